"""Joins the parts of this package, for one interpreter."""

from __future__ import annotations

import contextlib
import os
import sys

from rollcall._link.agent import warn
from rollcall._sources import script, search, store
from rollcall._sources.loading import Loading
from rollcall._sources.versions import Versions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from rollcall._watch.rank import Rank


class ProgramFiles:
    """A job whose files cannot be kept runs those on disk."""

    def __init__(self, rank_pid: str) -> None:
        self._parts: tuple[Versions, Loading] | None = None
        if not os.environ.get(store.VARIABLE):
            return
        with _warning_of_failure():
            versions = Versions(store.Store(os.environ[store.VARIABLE]), rank_pid)
            loading = Loading(versions)
            loading.install()
            self._parts = versions, loading

    def search(self) -> None:
        """Keeps all of the program's files, unless another process of this agent has."""
        if self._parts:
            versions = self._parts[0]
            with _warning_of_failure():
                others = (*sys.path, *search.editable_packages().values())
                home = script.home_folder(versions)
                versions.search([home, *map(os.path.abspath, others)], home)

    def read(self, path: str) -> bytes:
        """The file as a recovery would run it. Raises OSError if there is no such file."""
        if self._parts and (version := self._parts[0].kept(os.path.abspath(path))):
            return version.source
        with open(path, "rb") as file:
            return file.read()

    def follow(self, rank: Rank) -> None:
        def note_step() -> None:
            if self._parts and rank.steps_taken == 0:
                with _warning_of_failure():
                    self._parts[0].note_first_step()

        rank.after_step.append(note_step)

    def start_program(self) -> None:
        """Call it last, since a waiting interpreter may have waited for hours."""
        if self._parts:
            with _warning_of_failure():
                self._parts[0].note_start()
                script.prepare(*self._parts)


@contextlib.contextmanager
def _warning_of_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warn(f"cannot keep the program's files ({error}), so a recovery runs those on disk")
