"""A thread that speaks for a rank whose main thread is busy or waiting."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import time

from rollcall import _adapters, _threads
from rollcall._link.agent import warn
from rollcall._watch import rank as ranks
from rollcall._watch import stacks
from rollcall._watch.exceptions import ExceptionWatch
from rollcall._watch.rank import Rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType

LOOK_EVERY_SECONDS = 0.25
# Once no step has ended for some looks, the pause between two is filled with quick glances.
LOOKS_BEFORE_GLANCES = 3
GLANCES_IN_PAUSE = 25
# There are more at first, since a stall would be told within these looks.
EARLY_LOOKS = 16
EARLY_GLANCES_IN_PAUSE = 100
# A program may take a few steps of its own before it forms its group.
ALONE_AFTER_SECONDS = 5.0
# Ranks can train together through these, out of our sight.
OTHER_TRANSPORTS = ("horovod", "mpi4py", "bagua", "hivemind")
SWALLOW_SIGTERM = {"jax": "JAX", "tensorflow": "TensorFlow"}


class Watcher:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._main = threading.main_thread()
        self._exceptions = ExceptionWatch(rank, threading.get_ident())
        rank.before_collective = self._exceptions.before_collective
        # Held during a look. Python kills a thread that is still in native code when it ends.
        self._looking = threading.Lock()
        self._exiting = self._grouped = False
        self._first_stepped_at: float | None = None
        self._page_version = self._still_looks = 0
        self._sent_stack = self._forward_stack = ""
        self._stack_differed = False
        # The program's tests or its libraries may replace time.sleep.
        self._sleep = threading.Event().wait

    def start(self) -> None:
        previous = sys.excepthook

        def excepthook(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            if ranks.current is self._rank:
                self._exceptions.note_uncaught(error)
            previous(kind, error, trace)

        sys.excepthook = excepthook
        atexit.register(self._finish)
        _threads.start(self._run)

    def _run(self) -> None:
        checks = self._rank.checks
        checks[:0] = [
            self._look_at_main_thread,
            self._note_exit,
            self._note_group,
            self._note_sigterm,
        ]
        while True:
            self._pause()
            with self._looking:
                self._rank.link.flush()
                for check in checks[:]:
                    try:
                        check()
                    except Exception as error:
                        checks.remove(check)
                        warn(f"cannot see all of this process ({error!r}); the job runs on")

    def _pause(self) -> None:
        """Until the next look. An evaluation may spend nearly all its time outside its model, as
        in waiting for its GPU, so looks alone would take it for a hang."""
        self._forward_stack = ""
        if self._still_looks < LOOKS_BEFORE_GLANCES or not self._rank.steps_taken:
            self._sleep(LOOK_EVERY_SECONDS)
            return
        glances = EARLY_GLANCES_IN_PAUSE if self._still_looks < EARLY_LOOKS else GLANCES_IN_PAUSE
        for left in reversed(range(glances)):
            self._sleep(LOOK_EVERY_SECONDS / glances)
            if stack := _new_forward_pass(self._rank, self._main_frame()):
                self._forward_stack = stack
                self._sleep(LOOK_EVERY_SECONDS * left / glances)
                return

    def _main_frame(self) -> FrameType | None:
        return sys._current_frames().get(self._main.ident or 0)

    def _finish(self) -> None:
        """This exit handler is registered before the program's, and so runs after them."""
        if ranks.current is self._rank and self._looking.acquire(timeout=1):
            self._exceptions.note_uncaught(getattr(sys, "last_value", None))
            self._begin_exit()
            self._note_group()
            # A script may run other interpreters before the one that trains.
            if self._rank.frameworks and not self._rank.failed:
                for listener in self._rank.at_exit:
                    listener()
            self._rank.link.flush()

    def _look_at_main_thread(self) -> None:
        frame = self._main_frame()
        self._exceptions.check(frame)
        if self._page_version == self._rank.page.version:
            self._still_looks += 1
            self._sample(frame)
        else:
            self._page_version, self._sent_stack = self._rank.page.version, ""
            self._still_looks = 0

    def _sample(self, frame: FrameType | None) -> None:
        stack = self._forward_stack or stacks.describe(frame)
        differs = _is_new_wait(frame) or stack != self._sent_stack
        # A loop that polls is now and then caught outside its sleep, and has not moved on for that.
        send = bool(self._forward_stack) or (
            differs and (self._stack_differed or not self._sent_stack)
        )
        self._stack_differed = differs and not send
        if send:
            self._sent_stack = stack
            self._rank.link.send({"stack_sample": stack})

    def _note_exit(self) -> None:
        if not self._main.is_alive() or getattr(threading, "_SHUTTING_DOWN", False):
            self._begin_exit()

    def _begin_exit(self) -> None:
        if not self._exiting:
            self._exiting = True
            self._rank.observe(exiting=True)
            if self._rank.page.version > 0 and not self._rank.failed:
                self._rank.begin_phase("exiting", ranks.START_UP_SECONDS)

    def _note_group(self) -> None:
        rank = self._rank
        if self._grouped or not rank.groups:
            return
        self._grouped = any(formed() for formed in list(rank.groups.values())) or any(
            name in sys.modules for name in OTHER_TRANSPORTS
        )
        if self._grouped:
            rank.observe(grouped=True, alone=False)
        elif rank.steps_taken > 0 and os.environ.get("WORLD_SIZE") != "1":
            self._first_stepped_at = self._first_stepped_at or time.monotonic()
            if self._exiting or time.monotonic() - self._first_stepped_at > ALONE_AFTER_SECONDS:
                rank.observe(alone=True)

    def _note_sigterm(self) -> None:
        # TensorFlow imports JAX too, so one that has formed a group comes first.
        groups, found = self._rank.groups, SWALLOW_SIGTERM.keys() & self._rank.frameworks
        names = [
            SWALLOW_SIGTERM[x] for x in sorted(found, key=lambda x: (not groups.get(x, bool)(), x))
        ]
        if not names:
            return
        with open("/proc/self/status", "rb") as status:
            caught = next(int(line[7:], 16) for line in status if line.startswith(b"SigCgt:"))
        # Python does not know of a handler that native code has installed.
        native = caught >> (signal.SIGTERM - 1) & 1 and not callable(
            signal.getsignal(signal.SIGTERM)
        )
        self._rank.observe(swallows_sigterm=names[0] if native else "")


def _is_new_wait(frame: FrameType | None) -> bool:
    """Whether a framework's call has begun since the last look.

    A healthy loop that waits for its GPU is nearly always at the same line, but in another call.
    """
    if not frame:
        return False
    in_framework = any(f"-packages/{x}/" in frame.f_code.co_filename for x in _adapters.FRAMEWORKS)
    return in_framework and _is_first_sight(frame)


def _new_forward_pass(rank: Rank, innermost: FrameType | None) -> str:
    """The stack, if it is inside a forward pass that was not seen before."""
    frame = innermost
    while frame:
        if rank.is_forward_pass(frame):
            return stacks.describe(innermost) if _is_first_sight(frame) else ""
        frame = frame.f_back
    return ""


def _is_first_sight(frame: FrameType) -> bool:
    if frame.f_trace or not frame.f_trace_lines:
        return False
    # Only a debugger reads this flag. Keeping the frame instead would keep its tensors alive.
    frame.f_trace_lines = False
    return True
