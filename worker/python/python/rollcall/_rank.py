"""What this process has to report, if it is a rank."""

from __future__ import annotations

import os
import signal
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._agent import Link, Page

START_UP_SECONDS = 600.0
FOREVER_SECONDS = 365 * 86400.0
# A SIGTERM that no stop explains within this time was meant for this process alone.
SIGNAL_GRACE_SECONDS = 2.0

current: Rank | None = None


class Rank:
    def __init__(self, page: Page, link: Link) -> None:
        self.page = page
        self.link = link
        self.frameworks: list[str] = []
        self.steps = 0
        self._lock = threading.RLock()
        self._generation = int(os.environ.get("ROLLCALL_GENERATION", "0"))
        self._explicit = False
        self._phases: list[tuple[str, float]] = []
        self._loss = self._rate = self._longest_gap = self._step_seconds = 0.0
        self._stepped_at = self._moved_at = time.monotonic()
        self._stop_checks = self._stop_at = 0
        self._stop_ordered = False
        self._terminated_at: float | None = None

    def greet(self) -> None:
        self.link.send({"greeting": {"frameworks": self.frameworks}})

    def step(self, loss: float | None, samples: int, explicit: bool) -> None:
        """The program's own reports replace those of the framework's hooks."""
        if self._explicit and not explicit:
            return
        if explicit and not self._explicit:
            self._explicit, self.steps = True, 0
        now = time.monotonic()
        took, self._stepped_at = now - self._stepped_at, now
        if self.steps > 0 and took > 0:
            self._step_seconds += (took - self._step_seconds) * (0.1 if self.steps > 1 else 1)
            self._rate = samples / self._step_seconds
        self._loss = self._loss if loss is None else loss
        self.publish(steps=1)

    def begin_phase(self, name: str, timeout: float | None) -> None:
        self._phases.append((name, min(timeout or FOREVER_SECONDS, FOREVER_SECONDS)))
        self.publish()

    def end_phase(self) -> None:
        self._moved_at = time.monotonic()
        self._phases.pop()
        self.publish()

    def publish(self, steps: int = 0) -> None:
        with self._lock:
            if self.page.version == 0:
                self._reclaim_link()
            now = time.monotonic()
            if self.steps > 0 and not self._phases:
                self._longest_gap = max(self._longest_gap, now - self._moved_at)
            self._moved_at = now
            self.steps += steps
            usual = ("training", 0.0) if self.steps > 0 else ("start-up", START_UP_SECONDS)
            name, budget = self._phases[-1] if self._phases else usual
            # A stall is told after four times this, so after twice the longest pause yet.
            longest = self._longest_gap / 2
            counts = (self._generation, self.steps, 0, self._stop_checks)
            times = (0, longest, self._step_seconds)
            self.page.write(*counts, budget, self._loss, self._rate, *times, name.encode())

    def _reclaim_link(self) -> None:
        """Another interpreter of the same shell script may have taken this one's place."""
        self._read_orders()
        if self.link.closed:
            self.link = type(self.link)(os.environ["ROLLCALL_AGENT_SOCKET"])
            self.greet()

    def _read_orders(self, wait: bool = False) -> None:
        for message in self.link.receive(wait):
            orders = message.get("orders", {})
            self._stop_ordered = self._stop_ordered or orders.get("stop", False)
            self._stop_at = self._stop_at or int(orders.get("stop_at", 0))

    def should_stop(self) -> bool:
        if self._stop_checks == 0:
            self._catch_termination()
        # The count is published before the orders are read. The agent sends the order before it
        # reads the count, so it never misses a call that went by without the order.
        self._stop_checks += 1
        self.publish()
        self._read_orders()
        while self._stop_ordered and not self._stop_at and not self.link.closed:
            self._read_orders(wait=True)
        waited = time.monotonic() - (self._terminated_at or time.monotonic())
        if waited > SIGNAL_GRACE_SECONDS and not self._stop_ordered:
            os.kill(os.getpid(), signal.SIGKILL)
        return self._stop_ordered and self._stop_checks >= self._stop_at

    def _catch_termination(self) -> None:
        """A scheduler sends SIGTERM to every process of the job, and not only to the agent."""

        def note(*_: object) -> None:
            if os.getpid() != own_pid:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.kill(os.getpid(), signal.SIGTERM)
            self._terminated_at = self._terminated_at or time.monotonic()

        own_pid = os.getpid()
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, note)
