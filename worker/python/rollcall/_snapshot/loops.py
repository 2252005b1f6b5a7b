"""The loops of rollcall.protect, under Rollcall.

The outermost open `steps` or `batches` leads: snapshots are taken between its iterations, and at
the start of an epoch. Loops inside it only follow, and are state like any other iterator.

A leading loop is known by its path: its number in the program, or in an epoch also that epoch's
index and its number there. On the way to a snapshot, a loop that had trained gives nothing and
leaves the state that it left the first time. One that had only evaluated runs again.
"""

from __future__ import annotations

from typing import Any, Callable, Generator, Iterator

from rollcall._snapshot import breaks, site
from rollcall._snapshot.cursor import length_of
from rollcall._snapshot.passes import Pass
from rollcall._snapshot.session import IN_EPOCH, GetRoots, Position, Session
from rollcall._snapshot.settings import Kind, Setting
from rollcall._snapshot.steps import Steps
from rollcall._state.errors import CannotKeep, SnapshotMismatch
from rollcall._state.given import Given
from rollcall._state.provider import COVERED, DATA
from rollcall._state.walk import Root
from rollcall._watch.rank import Source

# In a path, in the place of a loop's number: before the epoch's first line.
EPOCH_START = -1


def label_of(path: list[int]) -> str:
    return f"loop {path[0]}" if len(path) == 1 else f"{IN_EPOCH}loop {path[2]}"


class Leader:
    """The pass of the loop that leads."""

    def __init__(self, source: Pass, path: list[int], lines: object, first_iteration: int) -> None:
        self.source, self.path = source, path
        # The lines from which its first item was asked for.
        self.lines = lines
        self.first_iteration = first_iteration
        self.is_in_for = self.is_demoted = self.is_left = False
        # The last iteration has ended a step, and this one has been given its item.
        self.is_after_boundary = False
        # The passes that a zip() reads beside it. None until they have been looked for.
        self.siblings: list[Pass] | None = None


class Loops:
    def __init__(self, session: Session, given: Given, may_loop_again: Callable[[], bool]) -> None:
        self._session, self._rank, self._scopes = session, session.rank, session.catalog.scopes
        self._given = given
        self._may_loop_again = may_loop_again
        self.steps = Steps(session.framework)
        self.leader: Leader | None = None
        self.has_looped = False
        # The path of the next leading loop: [loop], or [loop, epoch, index].
        self._path = [0]
        # Of the outermost loop: the depth of its frame, and its range unless it is over batches.
        self._depth = 0
        self._numbers: range | None = None
        # The indices of the loops in an epoch that have been seen to train.
        self._training: set[int] = set()
        # The lines of loops that have been seen to have no zip() around them.
        self._unzipped: set[object] = set()
        self._unled_in_last_epoch = 0
        self._exits = breaks.Exits(self._scopes, lambda: session.is_stopping)
        session.finder.runs_the_loop = lambda each: site.is_in_use(each) or site.is_spent(each)
        first_step = session.position["step"] if session.position else 0
        self._rank.begin_at(first_step)
        self._rank.resumed_at = first_step

    @property
    def _target(self) -> dict[str, Any] | None:
        """The snapshot's position, until the program has got there."""
        return self._session.position

    @property
    def in_epoch(self) -> bool:
        return len(self._path) > 1

    def _roots(self, source: Pass | None = None) -> GetRoots:
        def roots() -> list[list[Root]]:
            given = self._given.roots()
            self._session.passes.given_ids = {id(group[0].value) for group in given}
            data = [Root("data", source.data, DATA | COVERED)] if source else []
            scopes = [Root(*each) for each in self._scopes.of_stack(self._depth).items()]
            return [*given, data, scopes]

        return roots

    def _position(
        self, path: list[int], leader: Leader | None = None, unused: int = 0
    ) -> Callable[[], dict[str, Any]]:
        numbers = self._numbers
        return lambda: {
            "path": path,
            "range": None if numbers is None else [numbers.start, numbers.stop, numbers.step],
            "training": sorted(self._training),
            "pass": leader and leader.source.save(unused),
            "siblings": [each.save(unused) for each in self._siblings_of(leader)] if leader else [],
            **self.steps.save(),
        }

    def _siblings_of(self, leader: Leader) -> list[Pass]:
        """Raises CannotKeep unless a new process could ask for this item as for the first."""
        if leader.is_left:
            return leader.siblings or []
        lines = tuple(site.lines_from(self._scopes, self._depth))
        if lines != leader.lines:
            raise CannotKeep(
                "it takes the items of its outermost loop in several places, as a prefetcher "
                "around run.batches does. Put run.batches(...) outermost, or all in run.steps(...)"
            )
        if leader.siblings is None and lines not in self._unzipped:
            wrappers = site.wrappers_in_use(self._scopes, self._depth, ("zip", "islice"))
            for each in (each for each in wrappers if type(each) is not zip):
                site.count_on(each, 0)
            others = [x for each in wrappers if type(each) is zip for x in site.siblings_in(each)]
            passes = [
                each if isinstance(each, Pass) else getattr(each, "source", None) for each in others
            ]
            if not all(isinstance(each, Pass) for each in passes):
                raise CannotKeep(
                    f"its loop is inside a zip() with another iterator. {site.OUTERMOST}"
                )
            leader.siblings = list(filter(None, passes))
            self._unzipped.update([] if passes else [lines])
        return leader.siblings or []

    def _refuse(self) -> None:
        with self._session.raise_as_snapshot_error():
            raise SnapshotMismatch("it was taken in a loop that this program does not have")

    def _next_path(self) -> list[int]:
        path = self._path[:]
        self._path[-1] += 1
        return path

    def _is_behind(self, path: list[int]) -> bool:
        """Whether the snapshot was taken after this loop had ended."""
        return bool(self._target and path < self._target["path"][: len(path)])

    def _begin_outermost(self, path: list[int], numbers: range | None, source: Pass | None) -> None:
        """Takes the baseline, and sets the range that the loop is to have."""
        session, target = self._session, self._target
        self._depth, self._numbers, self._training = (
            site.depth_of_loop(self._scopes),
            numbers,
            set(),
        )
        if not self.has_looped:
            self.has_looped = True
            session.say_unprotected("")
        kind = Kind.STEPS if source else Kind.EPOCHS
        length = {"the loop's end": Setting(kind, "", numbers.stop)} if numbers else {}
        session.begin_loop(
            self._roots(source), self._given.names(), self.steps.count, length, path[0]
        )
        if not target or self._is_behind(path):
            return
        is_same_kind = (target["range"] is None) == (numbers is None) or target.get("is_migrated")
        if (
            path != target["path"][:1]
            or not is_same_kind
            or (len(target["path"]) == 1) != bool(source)
        ):
            self._refuse()
        session.check_baseline()
        self._training = set(target["training"])
        self._undo_own_resume(range(*target["range"]) if target["range"] else numbers)

    def _undo_own_resume(self, first: range | None) -> None:
        """`first` is the range that the loop had. A later launch may give it another end."""
        session, numbers = self._session, self._numbers
        assert session.stored
        is_same_launch = not session.stored.restore.is_of_earlier_launch
        starts_later = is_shorter = False
        if first is not None and numbers is not None:
            starts_later, is_shorter = numbers.start != first.start, numbers.stop < first.stop
            self._numbers = range(first.start, numbers.stop, first.step)
        has_resumed = (
            session.has_loaded_other_weights or starts_later or (is_same_launch and is_shorter)
        )
        if has_resumed and not session.resized:
            session.undo_own_resume(only_blanks=not (is_same_launch or is_shorter))
            self._numbers = first if is_same_launch or is_shorter else self._numbers

    def _arrive(self, roots: GetRoots, replay: Callable[[], object] = lambda: None) -> None:
        target = self._target
        assert target
        self._session.resume(roots, target["step"], replay)
        self.steps.load(target)

    def _resume_pass(self, leader: Leader) -> None:
        target = self._target
        assert target
        if leader.path != target["path"]:
            self._refuse()

        def replay() -> None:
            if target["pass"] is None:
                return leader.source.close_pass()
            leader.source.restore(target["pass"])
            for sibling, saved in zip(self._siblings_of(leader), target["siblings"]):
                sibling.restore(saved)
            self._count_on(leader.source.count)

        self._arrive(self._roots(leader.source), replay)

    def _count_on(self, skipped: int) -> None:
        for each in (
            site.wrappers_in_use(self._scopes, self._depth, ("enumerate", "islice"))
            if skipped
            else ()
        ):
            site.count_on(each, skipped)

    def _end_iteration(self) -> bool:
        if not self.steps.end_iteration():
            self._rank.publish()
            return False
        self._rank.step(Source.LOOP, number=self.steps.count)
        self._session.after_step(self.steps.count)
        return True

    def _leave(self, path: list[int], roots: GetRoots, has_trained: bool, in_order: bool) -> None:
        """A loop has ended. If it has trained and another may follow, that needs its last state."""
        session, label = self._session, label_of(path)
        if in_order and len(path) == 1:
            session.end_loop()
        if not has_trained:
            return
        if len(path) == 1:
            session.finder.end_loop()
            is_needed = in_order and self._may_loop_again()
            why = "an earlier loop has ended in a way that a new process could not repeat"
        else:
            self._training.add(path[2])
            # In the first epoch it is not known yet whether another loop trains.
            is_needed, why = in_order and max(self._training) > path[2], ""
        if is_needed and not session.has_gap:
            session.pass_through(label, roots, lazily=len(path) > 1)
        else:
            session.leave_gap(label, why)

    def lead(self, source: Pass, numbers: range | None) -> Generator[Any, None, None]:
        """`numbers` is the range of a `steps`."""
        session, path = self._session, self._next_path()
        roots, is_behind = self._roots(source), self._is_behind(path)
        is_skipped = is_behind and session.has_earlier(label_of(path))
        if self.in_epoch:
            self.steps.count_unled()
            if not session.has_gap:
                session.mark(label_of(path), roots)
        else:
            self._begin_outermost(path, numbers, source)
            source.data = source.data if self._numbers is None else self._numbers
        if is_skipped:
            session.pass_through(label_of(path), roots, lazily=len(path) > 1)
            return session.finder.end_loop() if len(path) == 1 else None
        lines = tuple(site.lines_from(self._scopes, self._depth))
        leader = self.leader = Leader(source, path, lines, self.steps.iterations)
        leader.is_in_for = site.is_in_for(self._scopes)
        head = self._exits.variables_at_head()
        self.steps.begin_pass()
        if (target := self._target) and not is_behind:
            self._resume_pass(leader)
            leader.first_iteration = -1
            if self._exits.is_taken_again(target):
                source.close_pass()
        if not source.has_started:
            source.start(keep_settings=False)
        self._rank.claim(Source.LOOP)
        is_whole = False
        try:
            yield from self._iterate(leader, roots, is_behind)
            is_whole = True
        finally:
            self.leader = None
            self._rank.release(Source.LOOP)
            if not leader.is_demoted and not is_behind:
                self._end_pass(leader, roots, is_whole, head)

    def _iterate(self, leader: Leader, roots: GetRoots, is_behind: bool) -> Iterator[Any]:
        session, source, steps = self._session, leader.source, self.steps
        length, position = length_of(source.data), self._position(leader.path, leader)
        # The numbers of a `steps` are no batches, and are never dropped.
        is_data = source.is_rescaled

        def after_drop(count: int) -> None:
            for sibling in self._siblings_of(leader):
                sibling.drop(count)
            self._count_on(count)

        stepped = False
        while True:
            # The middle of an accumulation is no boundary, and nor is the end of a pass.
            if stepped and source.count != length:
                session.at_boundary(steps.count, steps.iterations, roots, position)
            try:
                item = [source.fetch_for_training(after_drop) if is_data else next(source)]
            except BaseException as error:
                session.withdraw()
                if isinstance(error, StopIteration):
                    return
                raise
            session.commit()
            leader.is_after_boundary = stepped
            yield item.pop()
            stepped = not is_behind and self._end_iteration()

    def _end_pass(
        self, leader: Leader, roots: GetRoots, is_whole: bool, head: frozenset[str]
    ) -> None:
        steps, path = self.steps, leader.path
        # The program has left the loop, perhaps after a step.
        stepped = not is_whole and steps.has_updated() and self._end_iteration()
        is_between_steps = stepped or (leader.is_after_boundary and not steps.has_begun_step())
        # A zip() around the loop has gone by now, so it must have been looked for at a boundary.
        is_known = leader.siblings is not None or leader.lines in self._unzipped
        leader.is_left = True
        if not is_whole and is_between_steps and is_known:
            # An item that no step has used is given again.
            self._at_exit(roots, head, stepped, self._position(path, leader, unused=not stepped))
        elif not is_whole and self.in_epoch:
            self._exits.in_doubt_at = steps.count
        if is_whole and len(path) == 1:
            # A later launch with more steps goes on from here.
            position = self._position(path)
            ended = {"count": leader.source.count, "ended": False, "settings": None}
            saved = (
                {**ended, "cursor": {"count": leader.source.count}}
                if self._numbers is not None
                else None
            )
            self._session.at_end(
                steps.count, steps.iterations, roots, lambda: {**position(), "pass": saved}
            )
        leader.source.close_pass()
        in_order = is_whole or site.is_leaving_in_order(self._scopes)
        self._leave(path, roots, steps.iterations != leader.first_iteration, in_order)

    def _at_exit(
        self, roots: GetRoots, head: frozenset[str], has_worked: bool, position: Position
    ) -> None:
        """Takes a snapshot at a `break`, if a later launch could tell whether to go on from it."""
        session, steps = self._session, self.steps

        def take(number: int) -> bool:
            return session.at_end(
                steps.count, steps.iterations, roots, lambda: {**position(), "exit": number}
            )

        self._exits.leave(head, steps.count, has_worked, self.in_epoch, take)

    def epochs(self, numbers: range) -> Iterator[int]:
        session, path, roots = self._session, self._next_path(), self._roots()
        is_behind = self._is_behind(path)
        self._begin_outermost(path, numbers, None)
        if is_behind and session.has_earlier(label_of(path)):
            session.pass_through(label_of(path), roots, lazily=False)
            return session.finder.end_loop()
        first_iteration = -1 if self._target else self.steps.iterations
        is_whole, head = False, self._exits.variables_at_head()
        try:
            yield from (
                self._give_plain_epochs(path[0]) if is_behind else self._give_epochs(path[0], roots)
            )
            is_whole = True
        finally:
            next_epoch = [path[0], self._path[1] + 1 if self.in_epoch else 0, EPOCH_START]
            self._path = [path[0] + 1]
            session.forget(IN_EPOCH)
            if not self._target:
                # A plain loop that has taken fewer steps than in the last epoch was cut short.
                unled = self.steps.count_unled()
                if not is_whole and (unled == 0 or 0 < self._unled_in_last_epoch <= unled):
                    self._at_exit(roots, head, True, self._position(next_epoch))
                in_order = is_whole or site.is_leaving_in_order(self._scopes)
                self._leave(path, roots, self.steps.iterations != first_iteration, in_order)

    def _give_plain_epochs(self, loop: int) -> Iterator[int]:
        for index, number in enumerate(self._numbers or ()):
            self._session.forget(IN_EPOCH)
            self._path = [loop, index, 0]
            yield number

    def _give_epochs(self, loop: int, roots: GetRoots) -> Iterator[int]:
        session, steps, numbers = self._session, self.steps, self._numbers
        assert numbers is not None
        first = self._target["path"][1] if self._target else 0
        self._count_on(first)
        steps.begin_pass()
        for index in range(first, max(first, len(numbers)) + 1):
            start, is_over = [loop, index, EPOCH_START], index >= len(numbers)
            session.forget(IN_EPOCH)
            if (target := self._target) and (target["path"] == start or is_over):
                self._arrive(roots)
                is_over = is_over or self._exits.is_taken_again(target)
            elif self._target and index > first:
                self._refuse()
            self._unled_in_last_epoch = steps.count_unled()
            if is_over:
                session.at_end(steps.count, steps.iterations, roots, self._position(start))
                return
            if not self._target:
                session.at_boundary(
                    steps.count, steps.iterations, roots, self._position(start), True
                )
                session.commit()
            session.pass_epoch_start(steps.count, roots, is_baseline=index == 0)
            self._path = [loop, index, 0]
            yield numbers[index]

    def is_only_prefetching(self) -> bool:
        """A program that takes a batch ahead of its loop has made that batch's pass the leader."""
        leader = self.leader
        if not leader or leader.is_in_for or self.in_epoch:
            return False
        return self.steps.iterations == leader.first_iteration
