"""Has a standby wait for its launch, and starts it cold after all if preloading could show."""

from __future__ import annotations

import importlib
import os
import signal
import sys

from rollcall._adapters import FIRST_STEP_IMPORTS, PRELOADED, RENUMBERED
from rollcall._standby import variables
from rollcall._standby.importing import Preloaded
from rollcall._standby.plan import FROM_OWN_COMMAND, Plan
from rollcall._watch import rank as ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from rollcall._link.agent import Link


def import_ahead(plans: str, limit: int | None, read_source: Callable[[str], bytes]) -> Preloaded:
    """For a standby that is no fork."""
    if plans == FROM_OWN_COMMAND:
        return _import_for_spare(limit, read_source)
    return Preloaded(Plan.read_all(plans), limit)


def _import_for_spare(limit: int | None, read_source: Callable[[str], bytes]) -> Preloaded:
    """Exits with the reason if the program is sure to fail on this host."""
    from rollcall._standby.own_imports import Imports

    try:
        imports = Imports(tuple(PRELOADED), read_source)
        names = list(dict.fromkeys(imports.found))
        if not imports.has_stopped:
            names += [each for name in names for each in FIRST_STEP_IMPORTS.get(name, ())]
        preloaded = Preloaded([Plan(names, imports.neighbours())], limit)
        for library in () if preloaded.obstacle or limit is not None else imports.needed:
            importlib.import_module(library)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    # The program's changes of variables come after these imports, and no rank has recorded them.
    preloaded.is_guarded = not imports.has_stopped
    return preloaded


class Standby:
    def __init__(self, link: Link, preloaded: Preloaded) -> None:
        self._link, self._preloaded = link, preloaded
        self._folder = os.getcwd()
        self._is_guarding = preloaded.is_guarded

    def wait(self) -> None:
        """Returns with the generation's variables set. The interpreter then goes on as ever."""
        link = self._link
        link.send({"warm": True})
        while not link.closed:
            for message in link.receive(wait=True):
                if "launch" in message:
                    return self._launch(message["launch"].get("variables", {}))
        os._exit(0)

    def _launch(self, given: dict[str, str]) -> None:
        preloaded = self._preloaded
        changed = [name for name in given if given[name] != os.environ.get(name)]
        os.environ.update(given)
        preloaded.environment.update(given)
        if preloaded.obstacle:
            self._start_cold(preloaded.obstacle)
        for name in changed:
            for module in preloaded.readers.get(name, set()) - RENUMBERED:
                self._start_cold(f"{module} reads {name} as it is imported")

    def guard(self, rank: ranks.Rank) -> None:
        """Call it last. Up to its first step the program must set variables as it did cold."""
        self._preloaded.draws.repeat()
        variables.on_change(self._check_change)
        rank.after_step.append(self._check_first_step)

    def _check_change(self, name: str, value: str | None, by_program: bool) -> None:
        preloaded = self._preloaded
        if not self._is_guarding or not ranks.current:
            return
        preloaded.relied_on.discard((name, value))
        if by_program and (name, value) not in preloaded.expected and preloaded.depend_on(name):
            self._start_cold(f"it gives {name} a new value in each start, and an import reads that")

    def _check_first_step(self) -> None:
        if self._is_guarding and self._preloaded.relied_on:
            name = min(name for name, _ in self._preloaded.relied_on)
            self._start_cold(f"it sets {name} only in some starts, and an import reads that")
        self._is_guarding = False

    def _start_cold(self, why: str) -> NoReturn:
        self._link.send({"needs_cold_start": why})
        rank = ranks.current
        # Its peers cannot do without it any more, so all ranks must start again.
        if rank and (rank.protection_decided or rank.steps):
            os.kill(os.getpid(), signal.SIGKILL)
        os.chdir(self._folder)
        run_again(self._preloaded.environment)


def run_again(environment: dict[str, str]) -> NoReturn:
    """Replaces this interpreter with a new one that has the same command line."""
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read().split(b"\0")[1:-1]
    os.execve(sys.executable, [sys.executable, *map(os.fsdecode, words)], environment)
