"""With --protect, refuses a program that no adapter has taken up."""

from __future__ import annotations

import os
import sys
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rollcall._watch.rank import Rank

VARIABLE = "ROLLCALL_PROTECT_FRAMEWORKS"
OWN_LOOP = (
    "--protect found no Keras fit, and no Hugging Face or Lightning Trainer, at work. In a loop of "
    "your own, add run = rollcall.protect(model=model, optimizer=optimizer), and iterate over "
    "run.steps(n) or run.batches(loader)"
)
# A program may take a few steps to warm up.
MOST_STEPS_BEFORE_LOOP = 10
# A program may join its group first, and then import the module that trains.
SECONDS_FOR_IMPORTS = 15.0


def is_asked_for() -> bool:
    return VARIABLE in os.environ


def is_expected() -> bool:
    """Whether this program is protected, or looks as if it will be."""
    return is_asked_for() or "rollcall._snapshot.gate" in sys.modules or _may_call_protect()


def watch(rank: Rank) -> None:
    if is_asked_for():
        rank.after_step.append(lambda: _check_step(rank))
        rank.checks.append(_GroupCheck(rank))
        rank.at_exit.append(lambda: _check_exit(rank))


def refuse(rank: Rank, why: str) -> None:
    """Exits at once, as the caller may be a hook whose exceptions are swallowed."""
    rank.refuse(f"it cannot be protected: {why}")
    os._exit(2)


def _check_step(rank: Rank) -> None:
    if rank.protection_decided:
        return
    if _may_call_protect():
        rank.protection_decided = True
    elif not _has_trainer() or rank.steps_taken >= MOST_STEPS_BEFORE_LOOP:
        refuse(rank, OWN_LOOP)
    rank.observe(unprotected=OWN_LOOP)


def _may_call_protect() -> bool:
    """Whether the program's code that is running names it anywhere."""
    import traceback

    from rollcall._state.liveness import nested_code
    from rollcall._watch.stacks import is_own

    frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    running = [frame.f_code for frame, _ in frames if is_own(frame.f_code.co_filename)]
    return any("protect" in code.co_names for x in running for code in (x, *nested_code(x)))


def _has_trainer() -> bool:
    from rollcall import _adapters

    return any(name in sys.modules for name in _adapters.PROTECT)


def _names_protect_anywhere() -> bool:
    """In any module of the program's that it has imported."""
    from rollcall._state.functions import code_in
    from rollcall._watch.stacks import is_own

    modules = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
    own = [x for x in modules if type(x.get("__file__")) is str and is_own(x["__file__"])]
    return _may_call_protect() or any(
        "protect" in x.co_names for each in own for x in code_in(each)
    )


class _GroupCheck:
    """A loop of JAX or TensorFlow shows no steps, and so would train on unnoticed."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._due: float | None = None

    def __call__(self) -> None:
        rank = self._rank
        if self._due is None:
            if any(formed() for name, formed in list(rank.groups.items()) if name != "torch"):
                self._due = time.monotonic() + SECONDS_FOR_IMPORTS
        elif time.monotonic() > self._due:
            self._due = float("inf")
            if not (rank.protection_decided or _has_trainer() or _names_protect_anywhere()):
                refuse(rank, OWN_LOOP)


def _check_exit(rank: Rank) -> None:
    """This may be a script that only prepares the data, so the job is judged when it ends."""
    if "torch" not in rank.frameworks and not rank.protection_decided:
        rank.observe(unprotected=OWN_LOOP)
