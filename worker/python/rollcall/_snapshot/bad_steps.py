"""Finds the step that leaves the weights not finite, and carries out the orders about such steps.

Reading all weights after every step would cost too much. So a small sample is read, without waiting
for the device. All are read when that sample, a loss or a snapshot is not finite, at the end of a
loop, and after each step that is taken again on the way to a suspect one.
"""

from __future__ import annotations

import collections
import contextlib
import math
from typing import Any, Callable, Protocol, Sequence

from rollcall._link.agent import sendable
from rollcall._snapshot.client import Client
from rollcall._snapshot.framework import Framework
from rollcall._snapshot.losses import LossLog
from rollcall._watch.rank import START_UP_SECONDS, Rank

LOOK_FOR_SIGNAL_SECONDS = 0.05
MOST_SAMPLES_NAMED = 64


class Batches(Protocol):
    """A pass over the training data."""

    is_open: bool

    def indices_of(self, number: int) -> list[Any]:
        """Those of that batch's samples. Empty if they are not known."""


def spread(items: Sequence[Any], count: int) -> Sequence[Any]:
    """Chooses so many for a sample: evenly, with the first and the last."""
    if len(items) <= count:
        return items
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]


class BadSteps:
    """There is one in a process. Its steps are numbered as those of snapshots are."""

    def __init__(self, rank: Rank, framework: Framework, client: Client, losses: LossLog) -> None:
        self._rank, self._weights = rank, framework.weight_check
        self._client, self._losses, self._orders = client, losses, client.orders.bad_steps
        # The last step whose batches have been dropped. Snapshots keep it.
        self.dropped_for = 0
        self._is_active = self._has_reported = self._is_suspicious = False
        # How many steps have ended.
        self._step = 0
        # Since all weights were last found finite: the steps whose loss or sample was not.
        self._bad_losses: set[int] = set()
        self._bad_samples: set[int] = set()
        # For the step under way: the batches that it has fetched, and what ends its hooks.
        self._batches: list[tuple[Batches, int]] = []
        self._hooks = contextlib.ExitStack()
        rank.after_step.append(lambda: self.after_step(self._step + 1))
        framework.counter.expect_loss.append(self._expect_loss)
        client.on_not_finite = self._suspect

    @property
    def is_tracing(self) -> bool:
        """Whether the step under way leads to the suspect one, or is that."""
        return self._step < self._orders.suspect

    def is_last_good_step(self, step: int) -> bool:
        """Whether the job will end with this step, should the next one be bad again."""
        return self._orders.stops and step == self._step == self._orders.suspect - 1

    def begin_loop(self, step: int) -> None:
        self._hooks.close()
        self._is_active, self._step = not self._has_reported, step
        self._weights.take_baseline()
        self._begin_step()

    def end_loop(self) -> None:
        self.check_all()
        self.close()

    def close(self) -> None:
        self._is_active = False
        self._hooks.close()

    def after_step(self, step: int) -> None:
        """This many steps have been taken. It is harmless to say so twice."""
        if not self._is_active or step == self._step:
            return
        was_tracing, has_stepped, self._step = self.is_tracing, step > self._step, step
        self._hooks.close()
        note = self._noting_in(self._bad_samples, step)
        if has_stepped and (seconds := self._weights.read_sample(note)):
            self._client.seconds_checking += seconds
        if has_stepped and (was_tracing or self._is_suspicious):
            self.check_all()
        if was_tracing and not self.is_tracing and self._is_active:
            self._rank.observe(passed_suspect=True)
        self._begin_step()

    def _begin_step(self) -> None:
        self._batches = []
        self._weights.begin_step(self._step + 1)
        if self.is_tracing:
            self._hooks.enter_context(self._weights.tracing_modules())
        if (skip := self._orders.skips.get(self._step + 1)) and skip.discards_update:
            self._rank.discarded_steps.add((self._rank.steps or self._rank.resumed_at) + 1)
            self._hooks.enter_context(self._weights.discarding_update())

    def _suspect(self) -> None:
        self._is_suspicious = True

    def _noting_in(self, steps: set[int], step: int) -> Callable[[float], None]:
        def note(value: float) -> None:
            if not math.isfinite(value):
                steps.add(step)
                self._suspect()

        return note

    def _expect_loss(self) -> Callable[[float], None] | None:
        return self._noting_in(self._bad_losses, self._step + 1) if self._is_active else None

    def note_batch(self, cursor: Batches | None, number: int) -> None:
        """The step under way has fetched a batch through a caller of `batches_to_drop`."""
        if cursor and self.is_tracing:
            self._batches.append((cursor, number))

    def batches_to_drop(self) -> int:
        """Call it before a training batch is fetched. So many must be read and dropped first."""
        step = self._step + 1
        if not self._is_active or step not in self._orders.skips or step <= self.dropped_for:
            return 0
        self.dropped_for = step
        return self._orders.skips[step].batches

    def check_all(self) -> None:
        """Waits for the device. On bad weights it returns only if the job ignores them."""
        if not self._is_active:
            return
        found = self._weights.find_bad()
        if found:
            return self._report(*found)
        self._is_suspicious = False
        self._bad_losses.clear()
        self._bad_samples.clear()

    def _report(self, parameter: str, device: str) -> None:
        rank, step = self._rank, min(self._bad_samples, default=self._step)
        self._has_reported = True
        self.close()
        is_gradient_bad = self._weights.had_bad_gradient(step)
        sign = "LOSS" if step in self._bad_losses else "GRADIENT" if is_gradient_bad else "NONE"
        # A pass that has ended within the step was an evaluation.
        batches = [(cursor, number) for cursor, number in self._batches if cursor.is_open]
        report: dict[str, Any] = {
            "step": step,
            "sign": sign,
            "parameter": sendable(parameter, 200),
            "device": device,
            "batches": max(collections.Counter(x for x, _ in batches).values(), default=0),
            "samples": sendable(_describe_samples(batches), 600),
            "module": sendable(self._weights.describe_bad_module(), 300),
        }
        # On a rank that was not to blame, this step's loss is good for the replay check.
        self._losses.after_step(self._step)
        self._losses.flush()
        rank.observe(bad_step=report)
        if self._orders.ignore:
            return
        # The program must not go on to save these weights, or to evaluate them.
        rank.begin_phase("bad step", START_UP_SECONDS)
        while not rank.link.closed:
            rank.read_orders(wait=True, timeout=LOOK_FOR_SIGNAL_SECONDS)
            rank.end_if_terminated()
        rank.end_phase()


def _describe_samples(batches: list[tuple[Batches, int]]) -> str:
    indices = [index for cursor, number in batches for index in cursor.indices_of(number)]
    text = ", ".join(map(str, indices[:MOST_SAMPLES_NAMED]))
    more = len(indices) - MOST_SAMPLES_NAMED
    return f"{text} and {more} more" if more > 0 else text
