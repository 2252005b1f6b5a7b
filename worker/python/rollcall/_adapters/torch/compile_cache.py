"""Passes what torch.compile has built and tuned to ranks on other hosts, such as a spare's.

On its own host a restarted rank finds that in PyTorch's cache. For the others, the first task
leaves it in the checkpoint folder. It is code, so it never goes through the agents, and a rank
takes it only from a file that nobody but its own user can have written.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import torch

from rollcall import _patch, _threads
from rollcall._adapters.torch.module_trace import has_compiled
from rollcall._link.agent import warn
from rollcall._watch.rank import Rank

MOST_BYTES = 256 << 20
# A folder whose disk hangs costs a recovery no more than this.
WAIT_FOR_DISK_SECONDS = 10.0


def _is_private(info: os.stat_result) -> bool:
    """A mount that makes up its owners and modes lets others read, and so fails this."""
    return stat.S_ISREG(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077


def _marker_of(content: bytes) -> Path:
    """It exists if this host's cache has that content."""
    from torch._inductor.runtime.runtime_utils import cache_dir

    return Path(cache_dir()) / f"rollcall-{hashlib.sha256(content).hexdigest()}"


class CompileCache:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        folder = os.environ.get("ROLLCALL_RANK_CHECKPOINT_DIR", "")
        # PyTorch has these functions from release 2.7.
        self._is_possible = bool(folder) and hasattr(torch.compiler, "save_cache_artifacts")
        self._has_taken_up = False
        # A kernel is cached under the number of its device.
        self._path = Path(folder, "compiled", f"v1-local-rank-{os.environ.get('LOCAL_RANK', '0')}")
        self._written_bytes = 0
        if self._is_possible and os.environ.get("GROUP_RANK") == "0":
            rank.after_step.append(_patch.Observers(rank, "what was compiled").guard(self._publish))

    def _publish(self) -> None:
        """Most is compiled in the first steps, so it looks after steps 2, 4, 8 and so on."""
        count = self._rank.steps_taken + 1
        if count < 2 or count & (count - 1) or not has_compiled():
            return
        content, _ = torch.compiler.save_cache_artifacts() or (b"", None)
        if self._written_bytes < len(content) <= MOST_BYTES:
            self._written_bytes = len(content)
            _marker_of(content).touch()
            _threads.start(lambda: self._write(content))

    def _write(self, content: bytes) -> None:
        """Other hosts compile for themselves if the folder does not allow this."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._path.parent) as file:
                if _is_private(os.fstat(file.fileno())):
                    file.write(content)
                    file.flush()
                    os.replace(file.name, self._path)

    def take_up(self) -> None:
        """Call it before a restored rank's first step."""
        if not self._is_possible or self._has_taken_up or not has_compiled():
            return
        self._has_taken_up, found = True, []

        def read() -> None:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with contextlib.suppress(OSError), open(os.open(self._path, flags), "rb") as file:
                if _is_private(os.fstat(file.fileno())):
                    found.append(file.read(MOST_BYTES))

        _threads.start(read).acquire(timeout=WAIT_FOR_DISK_SECONDS)
        if not found or (marker := _marker_of(found[0])).exists():
            return
        try:
            torch.compiler.load_cache_artifacts(found[0])
            marker.touch()
        except Exception as error:
            warn(f"cannot use {self._path} ({error!r}), so this rank compiles for itself")
