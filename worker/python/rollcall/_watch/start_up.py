"""Times a rank's way to its first step, so that an incident can say where its seconds went."""

from __future__ import annotations

import os
import time


class StartUp:
    def __init__(self) -> None:
        """Make it just before the program's first line."""
        self.restore_seconds = 0.0
        self._began = time.monotonic()
        self._loop_began: float | None = None
        self._is_told = False

    def begin_loop(self) -> None:
        """A protected loop is about to take its first step."""
        self._loop_began, self._is_told = time.monotonic(), False

    def end(self) -> dict[str, float] | None:
        """Call it after each step. After a first one, it gives a StartUp of proto/rank.proto."""
        if self._is_told:
            return None
        self._is_told, now = True, time.monotonic()
        loop_began = self._loop_began or now
        return {
            "set_up_seconds": loop_began - self._began - self.restore_seconds,
            "restore_seconds": self.restore_seconds,
            "first_step_seconds": now - loop_began,
            "total_seconds": time.time()
            - float(os.environ.get("ROLLCALL_RANK_STARTED", time.time())),
        }
