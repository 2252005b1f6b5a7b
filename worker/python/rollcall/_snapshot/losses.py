"""Sends each step's loss to the agent, which compares those of a replay with the first pass's."""

from __future__ import annotations

import collections
import math
import threading
import time
from typing import Callable

from rollcall._snapshot.framework import Counter
from rollcall._watch.rank import Rank

LEAST_PAUSE_SECONDS = 0.02
# A loss that has not arrived from its GPU after this many steps never will.
MOST_WAITING = 256
NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class _Step:
    def __init__(self, number: int, updates: int) -> None:
        self.number = number
        self.updates = updates
        self.expected = 0
        self.parts: list[float] = []


class LossLog:
    """A step's loss is the sum of those of its backward passes, up to its first update."""

    def __init__(self, rank: Rank, counter: Counter) -> None:
        self._rank = rank
        self._counter = counter
        self._open: _Step | None = None
        self._ended: collections.deque[_Step] = collections.deque()
        self._sending = threading.Lock()
        self._sent_at = 0.0
        counter.expect_loss.append(self._expect)
        rank.checks.append(self.flush)
        rank.at_exit.append(self.flush)

    def _expect(self) -> Callable[[float], None] | None:
        step = self._open
        if not step or step.updates != self._counter.updates:
            return None
        step.expected += 1
        return step.parts.append

    def after_step(self, number: int) -> None:
        """This many steps have been taken. It is harmless to say so twice."""
        step = self._open
        if step and step.number == number + 1:
            return
        self._open = _Step(number + 1, self._counter.updates)
        if step and step.expected and step.number <= number:
            self._ended.append(step)
            if time.monotonic() - self._sent_at >= LEAST_PAUSE_SECONDS:
                self.flush()

    def flush(self) -> None:
        with self._sending:
            ended, whole = self._ended, []
            while ended and (len(ended[0].parts) == ended[0].expected or len(ended) > MOST_WAITING):
                step = ended.popleft()
                whole += [step] * (len(step.parts) == step.expected)
            if whole:
                self._sent_at = time.monotonic()
                totals = [sum(step.parts) for step in whole]
                values = [x if math.isfinite(x) else NOT_FINITE[repr(x)] for x in totals]
                steps = [step.number for step in whole]
                self._rank.link.send({"losses": {"steps": steps, "values": values}})
