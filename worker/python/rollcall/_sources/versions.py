"""Decides which version of one of the program's files runs: the kept one, or the one on disk.

Until the launch's own rank has taken a step, a file runs as it is on disk, because the program or
its wrapper may just have written it. From then on, and in every later generation, it runs as it did
then. If it did not run then, it runs as the search at the launch found it.

A program may also write Python files while it trains, and those must never be kept. So a file that
is newer than the launch's search is left alone, and a subprocess sees what has been written since
its rank started.
"""

from __future__ import annotations

import os
import stat
import time

from rollcall._link.agent import warn
from rollcall._sources import search
from rollcall._sources import store as stores

# The kinds of record. For a file: what the search found, what ran, and that it must not be kept.
FOUND, RAN, REWRITTEN = "found", "ran", "rewritten"
# For a folder: that it has been searched, and that a kept file lies somewhere under it.
SEARCHED, FOLDER = "searched", "folder"
# For a rank's pid: when its program started, and that it has taken a step.
STARTED, STEPPED = "started", "stepped"
# When the store was first used, and that a warning has been given.
OPENED, WARNED = "opened", "warned"
MOST_FILE_BYTES = 4 << 20
# Of each text. After a `git checkout` there may be hundreds.
MOST_WARNINGS = 5

KEPT_VERSION_RUNS = "has changed on disk. This job goes on with the version that it kept"
NO_EARLIER_COPY = (
    "was modified after the launch, and this task has no earlier copy, so it runs as it is now"
)
CHANGED_AT_START_UP = "has changed since it first ran, so each start runs it as it is then"
CHANGED_FOR_SUBPROCESS = "has changed during the job, and a subprocess runs it as it is now"
NO_ROOM = "does not fit in the memory for kept files, so a recovery runs it as it is then"


class Version:
    def __init__(self, source: bytes, modified_ns: int) -> None:
        self.source = source
        self.modified_ns = modified_ns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and vars(self) == vars(other)

    @staticmethod
    def on_disk(path: str) -> Version | None:
        """None if it cannot be read. Of a file that is too large to keep, it reads only a part."""
        try:
            # Reading a pipe would take the program's text away from the interpreter.
            if not stat.S_ISREG(os.stat(path).st_mode):
                return None
            with open(path, "rb") as file:
                info = os.fstat(file.fileno())
                return Version(file.read(min(info.st_size, MOST_FILE_BYTES) + 1), info.st_mtime_ns)
        except OSError:
            return None


class Versions:
    """Every path here is absolute. Links are not followed, since one may be pointed elsewhere."""

    def __init__(self, store: stores.Store, rank_pid: str) -> None:
        """`rank_pid` is that of this process, or of the rank that it descends from."""
        self.store = store
        self._rank_pid = rank_pid
        is_rank = rank_pid == str(os.getpid())
        # A loader's worker that is started by spawn must run the same code as its parent.
        self._is_worker = not is_rank and _is_pools_worker()
        self._is_subprocess = not is_rank and not self._is_worker
        store.add(OPENED, "", b"%d" % time.time_ns())

    def search(self, roots: list[str], home: str | None = None) -> None:
        """Keeps the files under those of the folders that no process has searched yet.

        `home` is the program's own folder. It is given only before the program has begun.
        """
        roots = [x for x in roots if search.is_own(x + "/") and self.store.claim(SEARCHED, x)]
        for path in search.files_under(roots, home):
            # The other half is for the files that do run.
            if self.store.size > stores.MOST_BYTES // 2:
                return
            version = None if self.store.has(FOUND, path) else Version.on_disk(path)
            if version and (home or self._is_older(version, OPENED, "")):
                self._keep(FOUND, path, version)

    def note_start(self) -> None:
        self.store.add(STARTED, self._rank_pid, b"%d" % time.time_ns())

    def note_first_step(self) -> None:
        self.store.add(STEPPED, self._rank_pid)

    def runs_kept_files(self) -> bool:
        return _is_recovery() or self.store.has(STEPPED, self._rank_pid)

    def has(self, path: str) -> bool:
        kept = self.store.has(RAN, path) or self.store.has(FOUND, path)
        return kept and not self.store.has(REWRITTEN, path)

    def kept(self, path: str) -> Version | None:
        if not self.has(path):
            return None
        data = self.store.get(RAN, path) or self.store.get(FOUND, path) or b""
        modified, _, source = data.partition(b" ")
        return Version(source, int(modified))

    def stop_keeping(self, path: str) -> None:
        """For a file that the program wants to read anew."""
        self.store.add(REWRITTEN, path)

    def choose(self, path: str) -> tuple[Version | None, bool]:
        """For a file that is about to run: its version, and whether the disk has that untouched.

        Gives no version for a file that is not kept.
        """
        self.store.refresh()
        disk, kept = Version.on_disk(path), self.kept(path)
        has_run = self.store.has(RAN, path)
        has_changed = kept and (disk is None or disk.source != kept.source)
        if kept and (self.runs_kept_files() or (has_run and self._is_worker)):
            if has_changed and self._is_subprocess and disk and not self._predates_rank(disk):
                self._warn(path, CHANGED_FOR_SUBPROCESS)
                return None, True
            if has_changed:
                self._warn(path, KEPT_VERSION_RUNS)
            if not has_run:
                self._warn_if_late(path, kept)
            return kept, disk == kept
        if disk is None:
            return None, True
        if has_changed and has_run:
            self.stop_keeping(path)
            self._warn(path, CHANGED_AT_START_UP)
        elif self._predates_rank(disk):
            self._warn_if_late(path, disk)
        if self.store.has(REWRITTEN, path) or not (kept or self._is_older(disk, OPENED, "")):
            return None, True
        if self._keep(RAN, path, disk):
            return disk, True
        self._warn(path, NO_ROOM)
        return None, True

    def _is_older(self, version: Version, kind: str, key: str) -> bool:
        return version.modified_ns < int(self.store.get(kind, key) or 0)

    def _predates_rank(self, version: Version) -> bool:
        """If so, the program that is running now cannot have written it."""
        return self._is_older(version, STARTED, self._rank_pid)

    def _keep(self, kind: str, path: str, version: Version) -> bool:
        data = b"%d %b" % (version.modified_ns, version.source)
        if len(version.source) > MOST_FILE_BYTES or not self.store.add(kind, path, data):
            return False
        folder = os.path.dirname(path)
        while not self.store.has(FOLDER, folder) and self.store.add(FOLDER, folder):
            folder = os.path.dirname(folder)
        return True

    def _warn_if_late(self, path: str, version: Version) -> None:
        launched = max(
            float(os.environ.get("ROLLCALL_RUN_STARTED", "inf")),
            float(os.environ.get("ROLLCALL_VERSION_SINCE", "0")),
        )
        if _is_recovery() and version.modified_ns / 1e9 > launched:
            self._warn(path, NO_EARLIER_COPY)

    def _warn(self, path: str, text: str) -> None:
        if self.store.has(WARNED, f"{MOST_WARNINGS} {text}"):
            return
        if not self.store.claim(WARNED, f"{path} {text}"):
            return
        for count in range(1, MOST_WARNINGS + 1):
            if self.store.claim(WARNED, f"{count} {text}"):
                more = ". Further such files are not listed" if count == MOST_WARNINGS else ""
                return warn(f"{path} {text}{more}")


def _is_pools_worker() -> bool:
    with open("/proc/self/cmdline", "rb") as file:
        command = file.read()
    return b"from multiprocessing." in command or b".popen_loky_posix" in command


def _is_recovery() -> bool:
    """A waiting interpreter learns its generation only when it is woken."""
    first = os.environ.get("ROLLCALL_VERSION_GENERATION", "1")
    return os.environ.get("ROLLCALL_GENERATION", first) != first
