"""With --protect, refuses a program that no adapter has taken up."""

from __future__ import annotations

import os
import sys
import threading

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


def is_asked_for() -> bool:
    return VARIABLE in os.environ


def is_expected() -> bool:
    """Whether this program is protected, or looks as if it will be."""
    return is_asked_for() or "rollcall._snapshot.gate" in sys.modules or _may_call_protect()


def watch(rank: Rank) -> None:
    if is_asked_for():
        rank.after_step.append(lambda: _check_step(rank))
        rank.checks.append(lambda: _check_groups(rank))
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


def _check_groups(rank: Rank) -> None:
    """A loop of JAX or TensorFlow shows no steps, and so would train on unnoticed."""
    others = any(formed() for name, formed in list(rank.groups.items()) if name != "torch")
    if others and not (rank.protection_decided or _has_trainer() or _may_call_protect()):
        refuse(rank, OWN_LOOP)


def _check_exit(rank: Rank) -> None:
    """This may be a script that only prepares the data, so the job is judged when it ends."""
    if "torch" not in rank.frameworks and not rank.protection_decided:
        rank.observe(unprotected=OWN_LOOP)
