"""Protects a Python rank, and tells Rollcall how it is doing. Outside Rollcall it does nothing."""

from __future__ import annotations

import contextlib

from rollcall import checkpoint
from rollcall._run import Run
from rollcall._watch import rank as ranks
from rollcall._watch.rank import Source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import SupportsFloat

__all__ = ["Run", "SnapshotError", "checkpoint", "phase", "protect", "should_stop", "step"]


class SnapshotError(RuntimeError):
    """The program cannot be protected, or what is stored is not its own and is left as it is."""


def protect(*, ignore: Iterable[object] = (), **objects: object) -> Run:
    """Keeps a training loop's state through any fault, and restores it where the loop goes on.

    Pass the model and the optimizer, under any names. Whatever else the loop can reach, and
    training has changed, is kept without being named. `ignore` has objects, or names of variables
    and attributes, that are never looked into or restored. Every rank must call it, and then train
    in the loops of the Run that it gives.
    """
    if not isinstance(ignore, (list, tuple, set, frozenset)):
        raise TypeError(
            f"ignore= takes a list, as in ignore=[cache], and not a {type(ignore).__name__}"
        )
    if not ranks.current:
        return Run()
    from rollcall._adapters import choice
    from rollcall._snapshot import run

    framework, obstacle = choice.choose(ranks.current, objects.values())
    return run.protect(ranks.current, framework, obstacle, objects, ignore)


def step(loss: SupportsFloat | None = None, samples: int = 0, number: int | None = None) -> None:
    """Reports that a training step has ended, on this many samples.

    `number` counts the finished steps since training began, those before a resume too. With it,
    Rollcall can tell how many steps a restart lost.
    """
    if ranks.current:
        value = loss.detach() if hasattr(loss, "detach") else loss  # type: ignore[union-attr]
        ranks.current.step(
            Source.PROGRAM,
            None if value is None else float(value),
            float(samples),
            None if number is None else max(int(number), 0),
        )


@contextlib.contextmanager
def phase(name: str, timeout: float | None = None) -> Iterator[None]:
    """Marks work that may go `timeout` seconds without a step, or any time if that is None."""
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    rank = ranks.current
    if rank:
        rank.begin_phase(name, timeout)
    try:
        yield
    finally:
        if rank:
            rank.end_phase()


def should_stop() -> bool:
    """Whether to save and exit now, after a stop or a preemption.

    Every rank must call it equally often, such as once a step: it turns true at the same call on
    all of them. From its first call on, a stop no longer sends this process a signal.
    """
    return ranks.current.should_stop() if ranks.current else False
