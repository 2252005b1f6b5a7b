"""A protected rank's side of proto/snapshot.proto: what to restore, and when and where to write."""

from __future__ import annotations

import collections
import contextlib
import os
import signal
import statistics
import threading
import time
from typing import Any, Callable, Iterator, NamedTuple

from rollcall import _threads
from rollcall._link.agent import sendable
from rollcall._link.messages import SnapshotOrders, parse_snapshot_orders
from rollcall._snapshot.buffers import Buffers
from rollcall._snapshot.draft import Draft
from rollcall._snapshot.framework import Framework, PendingCopy
from rollcall._snapshot.frozen import Frozen
from rollcall._watch.rank import START_UP_SECONDS, Rank

WAIT_FOR_LAST_GRANT_SECONDS = 30.0
# For a coordinator that has frozen while it had the ranks hold.
MOST_HOLD_SECONDS = 120.0
LOOK_FOR_SIGNAL_SECONDS = 0.05
# The work on a snapshot of this size is shown as a phase, so that it is never taken for a stall.
LEAST_SLOW_BYTES = 256 << 20
WAIT_AT_EXIT_SECONDS = 30.0
# Snapshots are spaced by their cost. They leave room for the checks in between, up to this share.
MOST_SHARE_FOR_CHECKS = 0.6


class Written(NamedTuple):
    """A snapshot that is written, or being written, and that the agent has not been told of."""

    draft: Draft
    taken: dict[str, Any]
    seconds: float
    is_last: bool
    # It has filled a frozen buffer, which is a cost that comes once.
    is_first: bool


class Client:
    """There is one in a process. Making it tells the agent that the rank is protected."""

    def __init__(self, rank: Rank, framework: Framework) -> None:
        """Waits until the agent has the snapshot to restore, if there is one."""
        self._rank = rank
        self._framework = framework
        self._parsed = (rank.snapshot_orders, parse_snapshot_orders(rank.snapshot_orders))
        # The fields of the last RankSnapshots that was sent.
        self._last_status: dict[str, Any] = {}
        self._sending = threading.Lock()
        self._buffers = Buffers(framework.pin)
        self.frozen = Frozen()
        # Is called on any thread if a snapshot's weights are not finite.
        self.on_not_finite: Callable[[], None] = lambda: None
        self._is_slow = False
        # The last snapshot of a loop has come to nothing for a reason that a second try removes.
        self.should_retry = False
        self._costs: collections.deque[float] = collections.deque(maxlen=3)
        # What has been spent on the next snapshot before its boundary.
        self.seconds_ahead = 0.0
        # What the check of the weights has taken since the last snapshot, where that is costly.
        self.seconds_checking = 0.0
        self._defer = True
        # The last grant that has been answered.
        self._used_grant = 0
        self._written: Written | None = None
        self._copy: PendingCopy | None = None
        # Held by the thread that waits for a pending copy.
        self._finishing = threading.Lock()
        # The step of the latest boundary and of the one before.
        self._step = self._previous_step = self._last_handled_step = self._first_step = 0
        self._paced_from = (0, time.monotonic())
        # A snapshot was due at the latest boundary. If none is written, `commit` says so.
        self._is_owed = False
        self._bad_losses = self._earlier_bad_losses = 0
        framework.counter.before_update = self._before_update
        rank.at_exit.append(self._await_threads)

        rank.begin_phase("restoring", START_UP_SECONDS)
        own = int.from_bytes(os.urandom(8), "little") | 1
        self._send(interpreter=str(own))
        while not (self.orders.ready and self.orders.interpreter == own) and not rank.link.closed:
            rank.read_orders(wait=True)
        rank.end_phase()

    @property
    def orders(self) -> SnapshotOrders:
        if (message := self._rank.snapshot_orders) is not self._parsed[0]:
            self._parsed = (message, parse_snapshot_orders(message))
        return self._parsed[1]

    @property
    def has_written(self) -> bool:
        return self._written is not None

    def _send(self, **fields: object) -> None:
        with self._sending:
            self._last_status.update(fields)
            self._rank.link.send({"snapshots": self._last_status})

    def _before_update(self) -> None:
        if copy := self._copy:
            copy.before_update(self.own_work)

    def _await_threads(self) -> None:
        """Python aborts if it ends while another thread is inside a framework's native code."""
        if self._finishing.acquire(timeout=WAIT_AT_EXIT_SECONDS):
            self._finishing.release()
            self._buffers.wait()

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Around what training waits for because of a snapshot."""
        if not self._is_slow:
            yield
            return
        self._rank.begin_phase("snapshot", START_UP_SECONDS)
        try:
            yield
        finally:
            self._rank.end_phase()

    def begin_at(self, step: int) -> None:
        self._first_step = self._step = self._previous_step = self._last_handled_step = step
        self._paced_from = (step, time.monotonic())
        if self.orders.wants_last and not self._rank.termination.is_deferred:
            self._rank.termination.defer()
            self._rank.checks.append(self._rank.end_if_terminated)

    def tell_restored(self) -> None:
        self._send(restored=True)

    def tell_loop(self, has_ended: bool, step: int) -> None:
        self._send(loop_ended=has_ended, last_step=step)

    def is_stopping(self) -> bool:
        """Whether a stop or a drain has begun."""
        self._rank.read_orders()
        return bool(self.orders.stop_signal or self.orders.schedule.hold)

    def _has_grant(self) -> bool:
        return self.orders.grant not in (0, self._used_grant)

    def is_due_within(self, step: int, count: int) -> bool:
        """Whether a snapshot may be wanted in the `count` steps after `step`."""
        return self.orders.schedule.hold or self._is_scheduled(step, count)

    def _is_scheduled(self, step: int, count: int) -> bool:
        first, stride = self.orders.schedule.first, self.orders.schedule.stride
        due = first if first > step else step + stride - (step - first) % stride
        return due <= step + count

    def wants_draft(self, step: int) -> bool:
        """Call it at each boundary. A draft is wanted to be written, or to tell its size."""
        # Of two boundaries with no step between them, all ranks must choose the same: the first.
        if step == self._step:
            return False
        self._previous_step, self._step = self._step, step
        self._earlier_bad_losses, self._bad_losses = self._bad_losses, self._rank.bad_losses
        self._rank.read_orders()
        if "own_bytes" not in self._last_status:
            return True
        if step <= self._last_handled_step:
            return False
        if self._wait_while_held(until_grant=True):
            self._is_owed = True
            return True
        # A framework may count several steps between two boundaries.
        is_due = self._is_scheduled(self._previous_step, step - self._previous_step)
        self._is_owed = is_due and not self._finishing.locked()
        # New buffers are got ready from the first boundary after their grant, due or not.
        orders = self.orders
        is_ready = self._has_grant() and self._buffers.prepare(orders.grant, orders.buffers)
        return self._is_owed and is_ready

    def pass_by(self, step: int) -> None:
        """Call it at a boundary at which no snapshot can be taken."""
        self._rank.read_orders()
        if self.orders.schedule.hold and step > self._last_handled_step:
            self._last_handled_step = step
            self._send(skipped=step)

    def wants_last(self, step: int) -> bool:
        """Whether to write the end of a loop."""
        self._previous_step, self._step, self._is_owed = self._step, step, False
        self._earlier_bad_losses = self._bad_losses
        self._rank.read_orders()
        with self._finishing:
            taken = self._last_status.get("taken", {})
        saved = max(self._first_step, taken["step"] if taken.get("trusted") else 0)
        return step > saved and self.orders.wants_last

    def await_grant(self, draft: Draft) -> bool:
        """Only for the end of a loop."""
        rank = self._rank
        with self._finishing:
            self._tell_sizes(draft)
        rank.begin_phase("last snapshot", 10 * WAIT_FOR_LAST_GRANT_SECONDS)
        deadline = time.monotonic() + WAIT_FOR_LAST_GRANT_SECONDS
        while not self._has_grant() and self.orders.wants_last:
            if rank.link.closed or time.monotonic() > deadline:
                break
            rank.read_orders(wait=True, timeout=1)
        rank.end_phase()
        return self._has_grant()

    def _tell_sizes(self, draft: Draft, **fields: object) -> None:
        self._is_slow = draft.nbytes() >= LEAST_SLOW_BYTES
        self._send(**draft.sizes(), defers_sigterm=self._rank.termination.is_deferred, **fields)

    def _pace(self, began: float) -> dict[str, float]:
        """The time of a step since the last snapshot."""
        step, since = self._paced_from
        self._paced_from = (self._step, time.monotonic())
        return {"step_seconds": (began - since) / (self._step - step)} if self._step > step else {}

    def write(self, draft: Draft, began: float, last: bool = False) -> None:
        """Starts the copy. `began` is when the drafting did. Follow it with commit or withdraw."""
        if not (draft.findings.is_complete or last) or not self._has_grant():
            return self._tell_sizes(draft)
        grant, buffers = self.orders.grant, self.orders.buffers
        seconds, self.seconds_ahead = time.monotonic() - began + self.seconds_ahead, 0.0
        mappings = self._buffers.map(grant, buffers) if draft.fits(buffers) else {}
        outdated = draft.find_outdated(buffers, mappings) if mappings else []
        self.should_retry = bool(outdated) or not mappings
        if self.should_retry:
            self._used_grant, self._last_handled_step = grant, self._step
            # With no step named, the coordinator does not settle it, and it can be taken again.
            taken = {"grant": grant, "step": 0 if last else self._step}
            return self._tell_sizes(
                draft, taken=taken, outdated_frozen=outdated, **self._pace(began)
            )
        is_first = any(x.frozen and not x.frozen.is_filled for x in buffers.values())
        start = time.monotonic()
        self._copy = draft.write(buffers, mappings, self._defer and not last)
        seconds += time.monotonic() - start
        seconds += min(self.seconds_checking, MOST_SHARE_FOR_CHECKS * seconds)
        self.seconds_checking = 0.0
        self._written = Written(
            draft, {"grant": grant, "step": self._step}, seconds, last, is_first
        )
        self._last_status.update(self._pace(began))

    def withdraw(self) -> None:
        """There was no further batch, so this was no boundary to go on from."""
        if self._written or self._is_owed:
            if self._written and self._copy:
                with self.own_work():
                    self._copy.wait()
                self._copy = None
            self._written, self._step, self._is_owed = None, self._previous_step, False

    def commit(self) -> None:
        """Call it after each boundary that is not withdrawn."""
        written, self._written = self._written, None
        was_owed, self._is_owed = self._is_owed, False
        if not written:
            if was_owed and self._step > self._last_handled_step:
                self._last_handled_step = self._step
                self._send(skipped=self._step)
            return
        bad_losses = self._earlier_bad_losses
        self._last_handled_step, self._used_grant = self._step, written.taken["grant"]
        if self._copy and not written.is_last:
            self._finishing = _threads.start(lambda: self._finish(written, bad_losses))
        else:
            self._finish(written, bad_losses)
        if not written.is_last:
            self._wait_while_held(until_grant=False)

    def _is_held(self) -> bool:
        orders, rank = self.orders, self._rank
        if not orders.schedule.hold or orders.schedule.hold_at > self._step:
            return False
        if not orders.stop_signal:
            return True
        # A program that answers a stop by itself must go on. Any other is about to be ended.
        handler = signal.getsignal(orders.stop_signal)
        is_ours = orders.stop_signal == signal.SIGTERM and rank.termination.is_deferred
        is_default = is_ours or handler in (signal.SIG_DFL, signal.default_int_handler)
        return is_default and not rank.checks_for_stop

    def _wait_while_held(self, until_grant: bool) -> bool:
        """Any further step would be lost. Says whether to take the snapshot of this one now."""
        if not self._is_held():
            return False
        rank, deadline = self._rank, time.monotonic() + MOST_HOLD_SECONDS
        self._send(holds_at=self._step, defers_sigterm=rank.termination.is_deferred)
        rank.begin_phase("holding", 10 * MOST_HOLD_SECONDS)
        try:
            while self._is_held() and not rank.link.closed and time.monotonic() < deadline:
                if until_grant and self.orders.schedule.hold_at == self._step and self._has_grant():
                    return True
                rank.read_orders(wait=True, timeout=LOOK_FOR_SIGNAL_SECONDS)
                rank.end_if_terminated()
        finally:
            rank.end_phase()
        self._send(holds_at=0)
        return False

    def _finish(self, written: Written, bad_losses: int) -> None:
        draft, taken, cost, is_last, is_first = written
        differing: set[str] = set()
        failure = ""
        if copy := self._copy:
            try:
                differing = copy.wait()
                cost += copy.seconds_waited()
            except RuntimeError as error:
                # If the GPU has faulted, the program will hear of it too.
                failure = f"a copy from its device has failed ({error})"
            self._copy = None
            self._defer = self._defer and not differing & draft.findings.changed_by_step
        # An abort can fill the weights with garbage, so this must come after the copy has ended.
        doubt = failure or self._framework.find_doubt()
        # A loss or a weight that is not finite has an incident of its own.
        is_finite = self._rank.bad_losses == bad_losses
        if not doubt and not draft.is_finite():
            is_finite = False
            self.on_not_finite()
        self._rank.observe(unprotected=sendable(doubt, 500))
        self._costs += [] if is_first else [cost]
        taken.update(
            trusted=is_finite and not doubt and not differing,
            fingerprint=str(draft.fingerprint()),
            sharded=draft.findings.sharded,
            ends_loop=is_last,
            reshardable=draft.findings.reshardable,
        )
        if differing:
            self.frozen.thaw(differing)
            draft.lay_out_again()
            self.should_retry, taken["step"] = True, 0 if is_last else taken["step"]
        self._tell_sizes(draft, taken=taken, cost_seconds=statistics.median(self._costs or [0]))
