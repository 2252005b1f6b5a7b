"""One protected run of training: its finder, the snapshot that it resumes from, and those it takes.

A loop, or a trainer's adapter, calls these in this order:

    begin_loop     where an outermost loop begins: takes the baseline
    pass_through   before lines that a new process will run again, and `mark` after them
    resume         where the snapshot to restore was taken
    at_boundary    between two steps, followed by `commit` or `withdraw`
    at_end         when a loop has ended
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from fractions import Fraction
from typing import Any, Callable, Dict, Iterable, Iterator

from rollcall import _patch, _threads
from rollcall._link.agent import sendable, warn
from rollcall._snapshot import breaks, trackers
from rollcall._snapshot import stored as names
from rollcall._snapshot.draft import Draft
from rollcall._snapshot.frozen import Frozen
from rollcall._snapshot.launches import EarlierLaunch
from rollcall._snapshot.layout import FORMAT_VERSION
from rollcall._snapshot.packing import pack
from rollcall._snapshot.passes import Passes
from rollcall._snapshot.process import Process
from rollcall._snapshot.settings import Setting, Settings, find_settings
from rollcall._snapshot.stored import Stored
from rollcall._snapshot.trail import Trail
from rollcall._state import baseline, seeds
from rollcall._state.arrays import Bytes
from rollcall._state.catalog import Catalog
from rollcall._state.errors import CannotKeep, SnapshotMismatch
from rollcall._state.finder import Finder, Roots
from rollcall._state.generators import get_states, put_states
from rollcall._state.record import Record
from rollcall._state.walk import collector_paused
from rollcall._watch.rank import START_UP_SECONDS

Position = Callable[[], Dict[str, Any]]
GetRoots = Callable[[], Roots]
# A snapshot that has failed is tried again once this many times its cost has passed.
PAUSE_AFTER_FAILURE = 50
# An epoch is short if it takes less than this many times what it costs to make it resumable.
SHORT_EPOCH = 200
# The buffers may be too small for the last snapshot, and then a frozen tensor may have changed.
TRIES_AT_END = 3
# The labels of an epoch's records and marks begin with the first of these.
IN_EPOCH, EPOCH_START = "epoch ", "epoch start"


class Session:
    def __init__(self, process: Process, kind: str, ignored: Iterable[object]) -> None:
        self.rank, self.framework = process.rank, process.framework
        self.kind, self.number = kind, process.sessions
        self.catalog = Catalog()
        self.finder = Finder(self.catalog, ignored)
        self.passes, self.bad_steps = Passes(self), process.bad_steps
        # Set until the state has been restored in full.
        self.stored: Stored | None = None
        self.position: dict[str, Any] | None = None
        self.resized = False
        # Gives the objects that the program has named, or a trainer's model.
        self.given: GetRoots = list
        self._process, self._client = process, process.client
        self._offset = process.furthest_step
        self._old_world_size = int(os.environ["WORLD_SIZE"])
        self._trail = Trail(self.framework, lambda: self._client.orders.spare_bytes)
        # The summary of the baseline. None while there is no baseline.
        self._baseline: bytes | None = None
        self._comparison: baseline.Comparison | None = None
        self._settings = Settings({})
        # Set from `check_baseline` until the restore, if the snapshot is of another launch.
        self._earlier_launch: EarlierLaunch | None = None
        # The step of such a snapshot, once it has been restored.
        self._launched_at: int | None = None
        # How many batches of this launch hold as many samples as one of the snapshot's.
        self._batch_ratio = Fraction(1)
        self._has_begun = False
        # Why a new process could not get to where the loop is, by the label of what is missing.
        self._gaps: dict[str, str] = {}
        self._retry_at = self._epoch_cost = 0.0
        # The step and the time at which the last epoch began.
        self._last_epoch: tuple[int, float] | None = None
        self._client.frozen = Frozen()
        self.framework.prepare(self)
        self.framework.before_walk(self)

    def take_up(self, stored: Stored) -> None:
        self.stored, self.position, self._offset = stored, stored.position(), stored.index["offset"]
        self.resized = stored.restore.world_size != self._old_world_size
        self._old_world_size = stored.restore.world_size
        self._client.frozen = Frozen(stored.thawed())

    def drop_stored(self) -> None:
        """Forgets the snapshot: it has been restored, or the program's checkpoint is further."""
        arrays = [self.stored.arrays] if self.stored else []
        self.stored = self.position = self._comparison = self._process.stored = None
        self._earlier_launch = None
        self.finder.end_restore()
        # Unmapping them takes about as long as restoring them did.
        _threads.start(arrays.clear)
        self._client.tell_restored()

    def close(self) -> None:
        """Training has ended, or has raised an exception."""
        self._trail.end_watch()
        self.bad_steps.close()
        self._baseline, self._trail.records = None, {}

    def fit_data(self, cursor: dict[str, Any] | None, loader: object) -> None:
        """Call it before `rescale`, with a cursor of the snapshot and the loader that it is for."""
        old, new = (cursor or {}).get("data"), self.framework.describe_data(loader)
        if old and self._earlier_launch:
            self._earlier_launch.check_data(old, new)
        self._batch_ratio = Fraction(old[1], new[1]) if old and old[1] and new[1] else Fraction(1)
        self.resized = self.resized or self._batch_ratio != 1

    def rescale(self, batches: int) -> int:
        """With other ranks or batches, how many batches cover no more than those that were used."""
        return batches * self._batch_ratio * self._old_world_size // int(os.environ["WORLD_SIZE"])

    def say_unprotected(self, why: str, is_lasting: bool = False) -> None:
        """`why` is a clause, or empty to take it back. A lasting one refuses a new job."""
        if why and is_lasting and not self._process.was_protected:
            self._process.refuse(f"it cannot be protected: {why}")
        self.rank.observe(unprotected=sendable(why, 500))

    @contextlib.contextmanager
    def raise_as_snapshot_error(self) -> Iterator[None]:
        """Turns the reason why the snapshot cannot be restored into the error that ends the job."""
        try:
            yield
        except (SnapshotMismatch, CannotKeep) as error:
            self._process.refuse_stored(str(error))

    @contextlib.contextmanager
    def _guarded(self, gap: str | None = None) -> Iterator[None]:
        """A failure to record costs the job its protection for a while, and nothing else.

        With `gap`, no snapshot is taken until that label is forgotten.
        """
        began = time.monotonic()
        try:
            with self.raise_as_snapshot_error() if self.stored else contextlib.nullcontext():
                yield
        except Exception as error:
            if self.stored or _patch.came_from_signal_handler(error):
                raise
            why = str(error) if isinstance(error, CannotKeep) else f"a snapshot failed ({error!r})"
            self.say_unprotected(why, is_lasting=isinstance(error, CannotKeep) or gap == "")
            if gap is not None:
                self._gaps[gap] = why
            else:
                self._retry_at = began + PAUSE_AFTER_FAILURE * (time.monotonic() - began)

    @property
    def is_stopping(self) -> bool:
        return self._client.is_stopping()

    @property
    def has_baseline(self) -> bool:
        return self._baseline is not None

    def begin_loop(
        self, roots: GetRoots, given: list[str], step: int, own: dict[str, Setting], number: int = 0
    ) -> None:
        """Every rank calls it. `given` has the names that a snapshot's program must have too.

        `own` has the settings that only the caller knows, such as the number of steps.
        """
        seeds.end_set_up()
        self._baseline, self._last_epoch = None, None
        self._gaps.pop("", None)
        self.passes.baseline = number
        self._client.tell_loop(False, self._offset + step)
        with self._guarded(gap=""):
            if obstacle := self.framework.find_obstacle():
                raise CannotKeep(obstacle)
            # A flag that says that a signal has come would stop the next launch too.
            finder, flags = self.finder, breaks.flags_of_signal_handlers()
            finder.ignored_names = tuple(sorted({*finder.ignored_names, *flags}))
            self.framework.before_walk(self)
            self.framework.note(finder.begin(roots(), will_restore=bool(self.stored)))
            objects = finder.known.by_id.values()
            found = dict((*self.framework.find_settings(objects), *own.items()))
            # An adapter knows better what a value is than its name tells.
            found.update((x, y) for x, y in find_settings(objects) if x not in found)
            self._settings = Settings(found)
            self._baseline = baseline.summarize(
                finder.known, given, self.framework.sample_weights(), self._settings.save()
            )
        if not self.stored:
            trackers.runs.begin_training(None)
            self._begin_at(step)

    def end_loop(self) -> None:
        """An outermost loop has ended in order."""
        self.bad_steps.end_loop()
        self._client.tell_loop(True, self._process.furthest_step)

    def _begin_at(self, step: int) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._process.tell_group_timeout()
            self._client.begin_at(self._offset + step)
            self.rank.start_up.begin_loop()
            self.rank.observe(loop_began=True)
        self.bad_steps.begin_loop(self._offset + step)
        self._process.losses.after_step(self._offset + step)

    def check_baseline(self) -> None:
        """Call it after `begin_loop`, for the loop that the snapshot to restore was taken in."""
        assert self.stored and self._baseline
        self.finder.known.made_count = self.stored.index.get("made", 0)
        with self.raise_as_snapshot_error():
            self._comparison = baseline.Comparison(
                self.stored.baseline(self._baseline), self._baseline
            )
        if self.stored.restore.is_of_earlier_launch:
            self._earlier_launch = EarlierLaunch(self._process, self.stored, self._settings)
            self._earlier_launch.check_settings(
                self._comparison.stored_settings, self._comparison.weights_differ
            )

    @property
    def has_loaded_other_weights(self) -> bool:
        """Whether the program's set-up has given it other weights than it had the first time."""
        return bool(self._comparison and self._comparison.weights_differ)

    def undo_own_resume(self, only_blanks: bool) -> None:
        assert self._comparison
        self.finder.restore(self._comparison.first_values(self.finder.known, only_blanks))

    def has_earlier(self, label: str) -> bool:
        return bool(self.stored and self.stored.has_earlier(label))

    def pass_through(self, label: str, roots: GetRoots, lazily: bool = True) -> None:
        """Records the state here, or on the way to a snapshot restores what was recorded here.

        With `lazily`, call `mark` or `end_watch` once the lines that will run again have ended.
        """
        self._trail.end_watch()
        began = time.monotonic()
        with self._guarded(gap=label):
            record = None
            if self.stored and self.stored.has_earlier(label):
                with self._restoring():
                    record = self.stored.restore_earlier(label, self.finder, roots())
            elif self.stored or not self.has_baseline:
                return
            if record:
                self._trail.records[label] = record
                return
            capture = self.finder.capture(roots(), thorough=True)
            record = Record.of(capture.nodes, capture.arrays)
            if lazily:
                self._trail.add_unless_unread(label, record, lambda work: self._spend(label, work))
            else:
                self._trail.add(label, record)
        if lazily:
            self._note_cost(began)

    def _spend(self, label: str, work: Callable[[], object]) -> None:
        began = time.monotonic()
        with self._guarded(gap=label):
            work()
        self._note_cost(began)

    def _note_cost(self, began: float) -> None:
        self._epoch_cost += time.monotonic() - began
        self._client.seconds_ahead = self._epoch_cost

    def end_watch(self) -> None:
        self._trail.end_watch()

    def mark(self, label: str, roots: GetRoots) -> None:
        """What the lines since `pass_through` have made is not state: they will make it again."""
        self._trail.end_watch()
        if self.has_baseline:
            self.framework.before_walk(self)
            self._spend(label, lambda: self.framework.note(self.finder.mark(label, roots())))

    @property
    def has_gap(self) -> bool:
        return bool(self._gaps)

    def leave_gap(self, label: str, why: str = "") -> None:
        """A new process could not get here. `why` is told if the loop comes to a boundary."""
        self._gaps.setdefault(label, why)

    def forget(self, prefix: str) -> None:
        """No later snapshot needs the records, marks and gaps whose labels begin so."""
        self._trail.end_watch()
        self.finder.forget(prefix)
        self._trail.records = {
            x: y for x, y in self._trail.records.items() if not x.startswith(prefix)
        }
        self._gaps = {x: why for x, why in self._gaps.items() if not x.startswith(prefix)}

    def pass_epoch_start(
        self, step: int, roots: GetRoots, is_baseline: bool = False, may_skip: bool = True
    ) -> None:
        """Call it before an epoch's first lines. With `is_baseline`, nothing need be recorded.

        In a short epoch in which no snapshot is due, nothing is recorded, and none can be taken.
        """
        last, self._last_epoch = self._last_epoch, (step, time.monotonic())
        if last and may_skip and not self.stored:
            is_short = time.monotonic() - last[1] < SHORT_EPOCH * self._epoch_cost
            if is_short and not self._client.is_due_within(self._offset + step, step - last[0] - 1):
                return self.leave_gap(EPOCH_START)
        self._epoch_cost = 0.0
        if not is_baseline and not self._gaps:
            self.pass_through(EPOCH_START, roots)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        began = time.monotonic()
        self.rank.begin_phase("restoring", START_UP_SECONDS)
        self.framework.before_restore()
        with self.raise_as_snapshot_error():
            yield
        self.rank.end_phase()
        self.rank.restart_clock()
        self.rank.start_up.restore_seconds += time.monotonic() - began

    def resume(
        self,
        roots: GetRoots,
        step: int,
        replay: Callable[[], object] = lambda: None,
        replays_last: bool = False,
    ) -> None:
        """Every rank calls it where the snapshot was taken. `replay` brings the data there.

        That comes before the restore, unless it starts threads that the restore would disturb.
        """
        assert self.stored
        self._trail.end_watch()
        generators = self.catalog.generators_of_process()
        own_draws = get_states(generators) if self._settings.has_new_seed else {}
        with self._restoring():
            self.stored.restore_state(self.finder, roots(), bool if replays_last else replay)
            if replays_last:
                replay()
        self._settings.put_back()
        trackers.runs.begin_training(self.stored.trackers())
        put_states(generators, own_draws)
        self._launched_at = step if self.stored.restore.is_of_earlier_launch else None
        self.drop_stored()
        self._begin_at(step)

    def after_step(self, step: int) -> None:
        self._process.furthest_step = self._offset + step
        # Where no loss can be seen, the check of the weights gives a number in its place.
        self.bad_steps.after_step(self._offset + step)
        self._process.losses.after_step(self._offset + step)

    def at_boundary(
        self,
        step: int,
        iterations: int,
        roots: GetRoots,
        position: Position,
        thorough: bool = False,
    ) -> None:
        """Call it before a step's first batch is fetched, and `commit` once there is one.

        Every rank must have made as many `iterations` at one step.
        """
        self.after_step(step)
        if self._gaps:
            if why := next(filter(None, self._gaps.values()), ""):
                self.say_unprotected(why)
            self._client.pass_by(self._offset + step)
        elif self.bad_steps.is_last_good_step(self._offset + step):
            self._take_last(step, lambda: self._draft(iterations, roots, position, True), False)
        elif self._client.wants_draft(self._offset + step):
            began = time.monotonic()
            if began < self._retry_at:
                return
            with self._guarded(), collector_paused(), self._client.own_work():
                self._client.write(self._draft(iterations, roots, position, thorough), began)

    def commit(self) -> None:
        if not self._client.has_written:
            return self._client.commit()
        began = time.monotonic()
        # The agent judges a replay by its losses before it takes another snapshot.
        self._process.losses.flush()
        self._process.was_protected = True
        with self._guarded():
            self._client.commit()
        # This snapshot's cost has been told already. Checking it and freeing it count for the next.
        self._client.seconds_ahead += time.monotonic() - began

    def withdraw(self) -> None:
        self._client.withdraw()

    def say_if_it_had_ended(self, step: int) -> None:
        if step == self._launched_at:
            self._launched_at = None
            self.rank.observe(had_finished=True)
            if os.environ.get("RANK", "0") == "0":
                warn(f"this loop had ended at step {step} in an earlier launch, and takes no step")

    def at_end(self, step: int, iterations: int, roots: GetRoots, position: Position) -> bool:
        """A loop has ended. Says whether its state has been written, for a checkpoint folder."""
        self.after_step(step)
        self.say_if_it_had_ended(step)
        self.bad_steps.check_all()
        return self._take_last(step, lambda: self._draft(iterations, roots, position, True), True)

    def _take_last(self, step: int, make_draft: Callable[[], Draft], has_ended: bool) -> bool:
        """Takes a snapshot whether or not one is due, since no later one may follow."""
        self._process.losses.flush()
        if self._gaps or not self._client.wants_last(self._offset + step):
            return False
        with self._guarded():
            for _ in range(TRIES_AT_END):
                draft = make_draft()
                if not (has_ended or draft.findings.is_complete):
                    break
                if not self._client.await_grant(draft):
                    break
                began = time.monotonic()
                with self._client.own_work():
                    self._client.write(make_draft(), began, last=True)
                    self.commit()
                if not self._client.should_retry:
                    return True
        return False

    def _draft(self, iterations: int, roots: GetRoots, position: Position, thorough: bool) -> Draft:
        assert self._baseline
        place, orders = pack(position()), self._client.orders
        capture = self.finder.capture(roots(), thorough)
        findings = self.framework.inspect(capture, orders.schedule.unreplicated)
        index = {
            "format": FORMAT_VERSION,
            "kind": self.kind,
            "script": self._process.script,
            "session": self.number,
            "offset": self._offset,
            "made": self.finder.known.made_count,
            "earlier": list(self._trail.records),
            "dropped_for": self.bad_steps.dropped_for,
            **findings.exports,
        }
        own = {
            names.INDEX: json.dumps(index, separators=(",", ":")).encode(),
            names.STATE: Record.of(capture.nodes, {}).text,
            names.POSITION: place,
            names.BASELINE: self._baseline,
        }
        if progress := trackers.runs.save():
            own[names.TRACKERS] = pack(progress)
        earlier = self._trail.arrays()
        arrays = {**capture.arrays, **earlier, **{name: Bytes(each) for name, each in own.items()}}
        if size := sum(each.nbytes for each in earlier.values()):
            capture.sizes["earlier states"] = size
        self._process.inventory.update(capture)
        frozen, keeps_replicated = self._client.frozen, "replicated" in orders.buffers
        if orders.freezes_nothing:
            frozen.give_up()
        return Draft(self.framework, arrays, findings, iterations, keeps_replicated, frozen)
