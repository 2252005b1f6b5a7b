"""What this process has to report, if it is a rank."""

from __future__ import annotations

import enum
import math
import os
import threading
import time

from rollcall._link.agent import sendable
from rollcall._watch.start_up import StartUp
from rollcall._watch.termination import Termination

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from rollcall._link.agent import Link, Page

# The coordinator's --startup-timeout takes the place of this for the start-up itself.
START_UP_SECONDS = 600.0
FOREVER_SECONDS = 365 * 86400.0
SMOOTHING = 0.1
# A loss counts as finite again after this long, so that even one bad step is told.
FINITE_FOR_SECONDS = 10.0

current: Rank | None = None


class Source(enum.IntEnum):
    """Who counts the steps. Once one has spoken, those below it are ignored."""

    OPTIMIZER = 1
    # The loops of rollcall.protect.
    LOOP = 2
    FRAMEWORK = 3
    PROGRAM = 4


class Rank:
    def __init__(self, page: Page, link: Link) -> None:
        self.page = page
        self.link = link
        self.frameworks: list[str] = []
        self.start_up = StartUp()
        # For each framework: whether this process has formed a group with its peers in it.
        self.groups: dict[str, Callable[[], bool]] = {}
        # The watcher's thread calls these a few times a second.
        self.checks: list[Callable[[], None]] = []
        # The thread that trains calls these, at the end of each step that counts.
        self.after_step: list[Callable[[], None]] = []
        # These are called when a program that has imported a framework ends without an exception.
        self.at_exit: list[Callable[[], None]] = []
        # Whether a frame is that of a model's forward pass.
        self.is_forward_pass: Callable[[FrameType], bool] = lambda _: False
        # A framework's hook calls this when the program begins a collective.
        self.before_collective: Callable[..., None] = lambda *_, **__: None
        # The number of the last step, and how many steps this process has taken.
        self.steps = self.steps_taken = 0
        self.source = Source.OPTIMIZER
        # A step's time, smoothed, and the part of it outside collectives. Zero is unknown.
        self.step_seconds = self.compute_seconds = 0.0
        # The longest that the rank has gone without progress between steps, outside phases.
        self.longest_gap = 0.0
        # How often a loss has been seen not to be finite.
        self.bad_losses = 0
        # The steps whose update is thrown away, so that their loss does not matter.
        self.discarded_steps: set[int] = set()
        # For a protected rank: the step that it has restored, and its RankSnapshotOrders.
        self.resumed_at = 0
        self.snapshot_orders: dict[str, Any] = {}
        # It is protected, or has said why it cannot be.
        self.protection_decided = False
        # An exception has ended the program. Nothing that follows is progress.
        self.failed = False
        self._lock = threading.RLock()
        self._generation = int(os.environ.get("ROLLCALL_GENERATION", "0"))
        self._observations: dict[str, object] = {}
        self._phases: list[tuple[str, float]] = []
        self._loss = self._samples = 0.0
        self._not_finite_at: float | None = None
        self._timed_steps = 0
        self._released = False
        self._stepped_at = self._moved_at = time.monotonic()
        self._stop_checks = self._stop_at = 0
        self._stop_ordered = False
        self.termination = Termination()
        self._reading = threading.RLock()

    def greet(self) -> None:
        self.link.send({"greeting": {"frameworks": self.frameworks}})

    def observe(self, **fields: object) -> None:
        """Sets fields of Observations in proto/rank.proto, and sends it if that changed it."""
        with self._lock:
            if any(
                (self._observations.get(name) or None) != (fields[name] or None) for name in fields
            ):
                self._observations.update(fields)
                self.link.send({"observations": self._observations})

    def claim(self, source: Source) -> bool:
        """Says whether `source` is the one that counts the steps from now on."""
        if source > self.source:
            self.source, self.steps, self._timed_steps = source, 0, 0
        elif source < self.source and self._released:
            self.source, self._timed_steps = source, 0
            self.observe(loss_known=False)
        self._released = self._released and source != self.source
        return source == self.source

    def release(self, source: Source) -> None:
        """Its loop has ended. Its figures stay until a lower source counts on from its step."""
        self._released = self._released or source == self.source

    def is_held_by(self, source: Source) -> bool:
        return source == self.source and not self._released

    def restart_clock(self) -> None:
        """Leaves what came since the last step, such as an evaluation, out of the next's time."""
        self._stepped_at = time.monotonic()

    def begin_at(self, step: int) -> None:
        """Training begins after this global step. Of several loops, the first one counts."""
        if not self._observations.get("global_steps"):
            self.observe(global_steps=True, first_step=step)

    def step(
        self,
        source: Source,
        loss: float | None = None,
        samples: float = 0,
        number: int | None = None,
        count: int = 1,
    ) -> None:
        """Ends `count` steps, or those up to the global step `number` if that is known.

        `samples` is this rank's share of their batches. Zero is unknown.
        """
        if not self.claim(source):
            return
        if number is not None:
            self.begin_at(max(number - 1, 0))
        self.steps = self.steps or self.resumed_at
        previous, self.steps = self.steps, self.steps + count if number is None else number
        now = time.monotonic()
        took, self._stepped_at = now - self._stepped_at, now
        # The first step has no start, and the second stands for the others until there are more.
        self._timed_steps += 1
        if self._timed_steps > 1:
            weight = SMOOTHING if self._timed_steps > 2 else 1
            count = max(self.steps - previous, 1)
            self.step_seconds += weight * (took / count - self.step_seconds)
            weight = weight if samples and self._samples else 1
            self._samples += weight * (samples / count - self._samples)
        if loss is not None:
            self.set_loss(loss, self.steps)
        if times := self.start_up.end():
            self.observe(start_up=times)
        for listener in self.after_step:
            listener()
        self.publish()
        self.steps_taken += 1

    def set_loss(self, loss: float, step: int) -> None:
        """The loss to show from the next write of the page on. `step` may be an earlier one."""
        self._loss = loss
        self.check_loss(loss, step)
        if not self._observations.get("loss_known"):
            self.publish()
            self.observe(loss_known=True)

    def check_loss(self, loss: float, step: int) -> None:
        """Notes since when the loss has not been finite. The value may be a scaled one."""
        if step in self.discarded_steps:
            return
        if not math.isfinite(loss):
            self.bad_losses += 1
            if self._not_finite_at is None:
                self.observe(not_finite_since=max(step, 1))
            self._not_finite_at = time.monotonic()
        elif self._not_finite_at and time.monotonic() - self._not_finite_at > FINITE_FOR_SECONDS:
            self._not_finite_at = None
            self.observe(not_finite_since=0)

    def begin_phase(self, name: str, timeout: float | None) -> None:
        self._phases.append((name, min(timeout or FOREVER_SECONDS, FOREVER_SECONDS)))
        self.publish()

    def end_phase(self) -> None:
        self._moved_at = time.monotonic()
        self._phases.pop()
        self.publish()

    def publish(self) -> None:
        """Writes the progress page, which also tells the agent that the rank has moved on."""
        with self._lock:
            if self.page.version == 0:
                self._reclaim_link()
            now = time.monotonic()
            if self.steps_taken > 0 and not self._phases:
                self.longest_gap = max(self.longest_gap, now - self._moved_at)
            self._moved_at = now
            training = self.steps > 0 or self.steps_taken > 0
            usual = ("training", 0.0) if training else ("start-up", START_UP_SECONDS)
            name, budget = self._phases[-1] if self._phases else usual
            rate = self._samples / self.step_seconds if self.step_seconds > 0 else 0
            # A stall is told after four times this, so after twice the longest pause yet.
            longest = self.longest_gap / 2
            counts = (self._generation, self.steps, 0, self._stop_checks)
            times = (self.compute_seconds, longest, self.step_seconds)
            self.page.write(*counts, budget, self._loss, rate, *times, name.encode())

    def _reclaim_link(self) -> None:
        """Another interpreter of the same shell script may have taken this one's place."""
        self.read_orders()
        if self.link.closed:
            self.link = type(self.link)(os.environ["ROLLCALL_AGENT_SOCKET"])
            self.greet()
            self.link.send({"observations": self._observations})

    def read_orders(self, wait: bool = False, timeout: float | None = None) -> None:
        with self._reading:
            for message in self.link.receive(wait, timeout):
                self.snapshot_orders = message.get("snapshots", self.snapshot_orders)
                orders = message.get("orders", {})
                self._stop_ordered = self._stop_ordered or orders.get("stop", False)
                self._stop_at = self._stop_at or int(orders.get("stop_at", 0))

    def refuse(self, why: str) -> None:
        """Has the job end with this reason and remedy, and not be restarted."""
        self.observe(refusal=sendable(why, 1500))

    @property
    def checks_for_stop(self) -> bool:
        return self._stop_checks > 0

    def end_if_terminated(self) -> None:
        """Ends a rank that has put off SIGTERM, unless a stop or a drain still needs it."""
        termination = self.termination
        if termination.noted_at is None or not termination.is_deferred:
            return
        # If another thread is reading, the orders are up to date.
        if self._reading.acquire(blocking=False):
            try:
                self.read_orders()
            finally:
                self._reading.release()
        orders = self.snapshot_orders
        if self.checks_for_stop and (self._stop_ordered or "stop_signal" in orders):
            return
        is_held = orders.get("schedule", {}).get("hold", False)
        if "stop_signal" in orders or (termination.is_overdue and not is_held):
            termination.end_process()

    def should_stop(self) -> bool:
        if self._stop_checks == 0:
            self.termination.defer()
        # The count is published before the orders are read. The agent sends the order before it
        # reads the count, so it never misses a call that went by without the order.
        self._stop_checks += 1
        self.publish()
        self.read_orders()
        while self._stop_ordered and not self._stop_at and not self.link.closed:
            self.read_orders(wait=True)
        self.end_if_terminated()
        return self._stop_ordered and self._stop_checks >= self._stop_at
