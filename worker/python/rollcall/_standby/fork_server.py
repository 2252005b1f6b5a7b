"""The agent's fork server. worker/agent/fork_server.h has the agent's side.

Each request makes a keeper and its standby, in the places that they have after a cold start:

    server ──fork──► go-between ──fork──► keeper ──fork──► standby
                     exits, so that the keeper becomes a child of the agent
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys
import warnings

from rollcall._standby.importing import Preloaded, open_files
from rollcall._standby.plan import Plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# Holds the path of the keeper's program.
VARIABLE = "ROLLCALL_FORK_SERVER"
# The descriptors that the agent gives the server, and those of worker/keeper/protocol.h.
REQUESTS, AGENT_OUTPUT, AGENT_ERROR = 3, 4, 5
CONTROL, ADOPTED = 3, 4
PR_SET_PDEATHSIG = 1
# Arrow's allocator has this thread, and prepares itself for a fork.
HARMLESS_THREADS = ("jemalloc_bg_thd",)


def _receive(source: socket.socket) -> tuple[str, list[int]]:
    """One packet, and the descriptors that came with it."""
    data, extras, _, _ = source.recvmsg(4096, socket.CMSG_SPACE(64), socket.MSG_CMSG_CLOEXEC)
    return data.decode(), [fd for *_, raw in extras for fd in array.array("i", raw)]


def _fork() -> int:
    # Python warns of any other thread, and those have been looked at.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def _find_obstacle(files_before: set[str]) -> str:
    """Why forks of this process would not be sound, as a clause."""
    # OpenBLAS ends its threads when a fork is about to happen.
    if (trial := _fork()) == 0:
        os._exit(0)
    os.waitpid(trial, 0)
    if opened := sorted(open_files() - files_before - {os.devnull, "/dev/urandom"}):
        return f"an import has opened {opened[0]}"
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            if thread != str(os.getpid()) and name.read().strip() not in HARMLESS_THREADS:
                return "an import has started a thread"
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return "an import has started a process"
    return ""


def _refuse(requests: socket.socket, answer: str) -> NoReturn:
    requests.send(answer.encode(errors="replace"))
    os._exit(0)


def serve(plans_path: str, limit: int | None) -> Preloaded:
    """Returns only in a new standby, whose variables then name its own socket and page."""
    keeper_program = os.environ.pop(VARIABLE)
    requests = socket.socket(fileno=REQUESTS)
    files = open_files()
    try:
        preloaded = Preloaded(Plan.read_all(plans_path), limit)
    except (Exception, SystemExit) as error:
        _refuse(requests, f"cold its imports could not be repeated ({error!r})")
    if preloaded.obstacle:
        _refuse(requests, f"cold {preloaded.obstacle}")
    if obstacle := _find_obstacle(files):
        _refuse(requests, f"unforkable {obstacle}")
    # The collector would otherwise write to the libraries' objects, and so copy their pages.
    gc.collect()
    gc.freeze()
    while True:
        request, fds = _receive(requests)
        if not fds:
            os._exit(0)
        if (go_between := _fork()) == 0:
            # Closing it any sooner would free a number that the keeper needs.
            with requests:
                _make_standby(fds[0], keeper_program)
            names = dict(zip(("ROLLCALL_AGENT_SOCKET", "ROLLCALL_PROGRESS_PAGE"), request.split()))
            os.environ.update(names)
            preloaded.environment.update(names)
            return preloaded
        os.close(fds[0])
        os.waitpid(go_between, 0)


def _make_standby(control: int, keeper_program: str) -> None:
    """Runs in the go-between, and returns in the standby."""
    try:
        has_exited, alive = os.pipe()
        if keeper := _fork():
            os.write(control, b"forked\0%d" % keeper)
            os._exit(0)
        # The agent must hear of the keeper before it hears from it.
        os.close(alive)
        os.read(has_exited, 1)
        os.close(has_exited)
        os.setpgid(0, 0)
        keepers_end, own_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        keeper = os.getpid()
        if standby := _fork():
            os.setpgid(standby, standby)
            _become_keeper(keeper_program, standby, control, keepers_end.fileno())
        keepers_end.close()
        for fd in (control, AGENT_OUTPUT, AGENT_ERROR):
            os.close(fd)
        _be_adopted(keeper, own_end)
    except BaseException:
        os._exit(1)


def _become_keeper(program: str, standby: int, control: int, adopted: int) -> NoReturn:
    for source, target in (
        (AGENT_OUTPUT, 1),
        (AGENT_ERROR, 2),
        (control, CONTROL),
        (adopted, ADOPTED),
    ):
        os.dup2(source, target)
    os.close(AGENT_ERROR)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program, [program, "--adopt", str(standby)])


def _be_adopted(keeper: int, link: socket.socket) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL.value)
    with link:
        _, streams = _receive(link)
    if os.getppid() != keeper or not streams:
        os._exit(1)
    for target, source in enumerate(streams):
        os.dup2(source, target)
        os.close(source)
    # Python chose this when its output was still the server's.
    if sys.__stdout__ and sys.__stdout__.isatty() and not sys.__stdout__.write_through:
        sys.__stdout__.reconfigure(line_buffering=True)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
