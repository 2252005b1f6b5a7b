"""What rollcall.protect gives under Rollcall: the Run, and the iterators of its loops."""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any, Callable, Generator, Iterable, Iterator

from rollcall._run import Run, Sized
from rollcall._snapshot import auto_protect
from rollcall._snapshot.framework import Framework
from rollcall._snapshot.gate import open_session
from rollcall._snapshot.loops import Loops
from rollcall._snapshot.passes import Pass
from rollcall._snapshot.session import Session
from rollcall._state.containers import Attributes
from rollcall._state.given import Given
from rollcall._state.provider import Provider, Slots, Writer
from rollcall._watch import rank as ranks

if TYPE_CHECKING:
    from rollcall._state.restore import Reader

OUTSIDE_LOOPS = (
    "it calls protect(), and trains outside run.steps, run.epochs and run.batches. Iterate over "
    "one of those"
)


class Handles:
    """What the program holds of one protected run. It tells whether another loop may yet begin."""

    def __init__(self, session: Session, given: Given, run: Run) -> None:
        self.session = session
        self.loops = Loops(session, given, self.may_loop_again)
        self._run = weakref.ref(run)
        # The results of steps(), epochs() and batches(), and whether each has been iterated over.
        self._made: weakref.WeakKeyDictionary[Sized, list[bool]] = weakref.WeakKeyDictionary()
        self.leading: Callable[[], LoopIterator | None] = type(None)

    def sized(self, begin: Callable[[], Iterator[Any]], data: object) -> Sized:
        used: list[bool] = []

        def begin_and_note() -> Iterator[Any]:
            used[:] = [True]
            return begin()

        made = Sized(begin_and_note, data)
        self._made[made] = used
        return made

    def may_loop_again(self, in_loop: bool = True) -> bool:
        """With `in_loop`, the calling `for` statement is taken to end now."""
        scopes, run = self.session.catalog.scopes, self._run()
        if any(not used or scopes.count_variables(x, in_loop)[0] for x, used in self._made.items()):
            return True
        # Beside the variables that are dead, this one and getrefcount's argument refer to it.
        return run is not None and scopes.count_variables(run, in_loop)[1] + 2 < sys.getrefcount(
            run
        )

    def show_batch(self, index: int) -> None:
        if run := self._run():
            run.batch = index

    def may_lead(self) -> bool:
        """Call it as a loop of steps or epochs begins."""
        if (iterator := self.leading()) and self.loops.is_only_prefetching():
            iterator.follow()
        return self.loops.leader is None


class LoopIterator:
    """The iterator of `steps` or `batches`. Its first item decides whether it leads or follows."""

    def __init__(self, handles: Handles, source: Pass, is_steps: bool) -> None:
        self._handles, self.source, self._is_steps = handles, source, is_steps
        self._items: Generator[Any, None, None] | None = None
        self.leads: bool | None = None

    def __iter__(self) -> LoopIterator:
        return self

    def __next__(self) -> Any:
        handles, source = self._handles, self.source
        if self.leads is None:
            is_free = handles.may_lead() if self._is_steps else handles.loops.leader is None
            self.leads = (
                is_free and not source.has_started and ranks.current is handles.session.rank
            )
            if self.leads:
                handles.leading = weakref.ref(self)
                self._items = handles.loops.lead(source, source.data if self._is_steps else None)
        if self._is_steps:
            return next(self._items or source)
        item = next(self._items) if self._items else source.fetch_for_training()
        handles.show_batch(source.count - 1)
        return item

    def follow(self) -> None:
        assert self._items and self._handles.loops.leader
        self._handles.loops.leader.is_demoted = True
        self._items.close()
        self._items, self.leads = None, False


class LoopProvider(Provider):
    """A loop that follows is state. One that leads has its place in the snapshot's position."""

    trains = True
    may_be_whole = False

    def __init__(self, handles: Handles) -> None:
        self._handles = handles

    def capture(self, value: LoopIterator, writer: Writer) -> None:
        writer.opaque = writer.harmless = bool(value.leads)
        writer.slots, writer.facts = {"source": value.source}, value._is_steps

    def create(self, kind: type, reader: Reader) -> Any:
        return LoopIterator(self._handles, Pass(self._handles.session, ()), reader.facts)

    def slots_of(self, value: Any) -> Slots:
        return Attributes(value)


class SizedProvider(Provider):
    """The program may hold its loader only through what `batches` has given."""

    def capture(self, value: Sized, writer: Writer) -> None:
        writer.opaque = writer.harmless = writer.is_made
        writer.slots = {"data": value._data}


class ProtectedRun(Run):
    def __init__(self, session: Session, objects: dict[str, object]) -> None:
        super().__init__()
        given = Given(session.catalog, objects)
        if session.framework.replaces_arrays:
            given.follow_variables(objects)
        session.given = given.roots
        handles = self._handles = Handles(session, given, self)
        session.catalog.add(LoopIterator, LoopProvider(handles))
        session.catalog.add(Sized, SizedProvider())
        rank = session.rank
        first_step = rank.steps_taken

        def check_for_loop() -> None:
            steps = rank.steps_taken - first_step
            if handles.loops.has_looped or steps not in (0, auto_protect.MOST_STEPS_BEFORE_LOOP):
                return
            if not handles.may_loop_again(in_loop=False):
                auto_protect.refuse(rank, OUTSIDE_LOOPS)
            if steps:
                session.say_unprotected(OUTSIDE_LOOPS)

        rank.after_step.append(check_for_loop)

    def steps(self, *bounds: int) -> Iterable[int]:
        handles, numbers = self._handles, range(*bounds)
        return handles.sized(
            lambda: LoopIterator(handles, Pass(handles.session, numbers, is_rescaled=False), True),
            numbers,
        )

    def batches(self, loader: Iterable[Any]) -> Iterable[Any]:
        handles = self._handles
        return handles.sized(
            lambda: LoopIterator(handles, Pass(handles.session, loader), False), loader
        )

    def epochs(self, *bounds: int) -> Iterable[int]:
        handles, numbers = self._handles, range(*bounds)

        def begin() -> Iterator[int]:
            is_outermost = handles.may_lead() and not handles.loops.in_epoch
            is_rank = ranks.current is handles.session.rank
            yield from handles.loops.epochs(numbers) if is_outermost and is_rank else numbers

        return handles.sized(begin, numbers)


def protect(
    rank: ranks.Rank,
    framework: Framework,
    obstacle: str,
    objects: dict[str, object],
    ignored: Iterable[object],
) -> Run:
    session = open_session(rank, framework, "protect()", obstacle, ignored)
    return ProtectedRun(session, objects) if session else Run()
