"""The one way in which Rollcall changes a library: it puts a function around one of its own."""

from __future__ import annotations

import functools

from rollcall._link.agent import warn
from rollcall._watch import rank as ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from rollcall._watch.rank import Rank, Source

    Observer = Callable[..., object]
    Undo = Callable[[], None]


def replace(owner: object, name: str, value: object) -> Undo:
    """Sets an attribute of a module, a class or an object, and gives what undoes that."""
    had_own, earlier = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, earlier) if had_own else delattr(owner, name)


def around(owner: object, name: str, wrapper: Callable[..., Any]) -> Undo:
    """`wrapper` gets the function that it replaces, and then the arguments of the call."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def patched(*args: object, **kwargs: object) -> Any:
        return wrapper(function, *args, **kwargs)

    return replace(owner, name, patched)


def before(owner: object, name: str, observer: Observer) -> Undo:
    """`observer` gets the arguments of each call."""

    def observed(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        observer(*args, **kwargs)
        return function(*args, **kwargs)

    return around(owner, name, observed)


def after(owner: object, name: str, observer: Observer) -> Undo:
    """`observer` gets the arguments of each call that has returned."""

    def observed(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        result = function(*args, **kwargs)
        observer(*args, **kwargs)
        return result

    return around(owner, name, observed)


class Observers:
    """Observers that only watch, and so must have no effect on the program.

    They depend on each other: if one fails, all stop, and the user is told once. None is called in
    a forked child.
    """

    def __init__(self, rank: Rank, subject: str, source: Source | None = None) -> None:
        """`subject` names what they show, for the warning. A failure releases `source`."""
        self._rank = rank
        self._subject = subject
        self._source = source
        self._failed = False

    def guard(self, observer: Observer) -> Callable[..., None]:
        def guarded(*args: object, **kwargs: object) -> None:
            if self._failed or ranks.current is not self._rank:
                return
            try:
                observer(*args, **kwargs)
            except Exception as error:
                if not came_from_signal_handler(error):
                    return self._give_up(error)
                raise

        return guarded

    def _give_up(self, error: Exception) -> None:
        self._failed = True
        if self._source:
            self._rank.release(self._source)
        # JAX raises a failed collective's error at whoever next reads a result. The program will
        # get it too, so the job does not run on.
        if not any(library in str(error) for library in ("Gloo", "NCCL")):
            warn(f"cannot follow {self._subject} ({error!r}); the job runs on")

    def before(self, owner: object, name: str, observer: Observer) -> None:
        before(owner, name, self.guard(observer))

    def after(self, owner: object, name: str, observer: Observer) -> None:
        after(owner, name, self.guard(observer))


def came_from_signal_handler(error: Exception) -> bool:
    """The program's handler can run inside an observer. What it raises is the program's."""
    import signal
    import traceback

    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
