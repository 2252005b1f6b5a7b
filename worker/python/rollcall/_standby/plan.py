"""Records what a rank that starts cold imports, and which variables it sets on the way."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from types import FunctionType

from rollcall import _patch
from rollcall._adapters import (
    FIRST_STEP_IMPORTS,
    FRAMEWORKS,
    NOT_PRELOADED,
    PATCHERS,
    PRELOADED,
    seeding,
)
from rollcall._imports import after_import, before_import
from rollcall._standby import variables
from rollcall._watch.stacks import is_own

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from rollcall._watch.rank import Rank

# Says for which ranks the agent keeps standbys: "always" or "if protected".
VARIABLE = "ROLLCALL_STANDBY_WANTED"
# A spare has this in the place of the path of its plans.
FROM_OWN_COMMAND = "*"
MOST_STEPS = 12_000
# A rank that has taken no step by then tells of its imports once they have paused.
SLOW_START_SECONDS = 8.0


class Plan:
    def __init__(
        self, steps: list[Any], files: dict[str, str], seeded_at: int = -1, obstacle: str = ""
    ) -> None:
        # In order. Each is a module's name, or a change as variables.on_change gives it.
        self.steps = steps
        # Where each top-level module came from.
        self.files = files
        # The index of the first step after the program has first seeded a global generator, or
        # drawn from NumPy's ahead of JAX.
        self.seeded_at = seeded_at
        # Why nothing can be preloaded, as a clause.
        self.obstacle = obstacle

    @staticmethod
    def read_all(path: str) -> list[Plan]:
        with open(path) as file:
            return [Plan(**json.loads(line)) for line in file]


def attribute_of(module: object, name: str) -> Any:
    """Some libraries import a part when it is asked for, which this does not do."""
    return getattr(module, "__dict__", {}).get(name)


def _is_preloadable(name: str, module: object) -> bool:
    package = name.partition(".")[0]
    if (package not in PRELOADED and package != "rollcall") or name.startswith(NOT_PRELOADED):
        return False
    # A program may well have a folder of its own called datasets.
    is_library = package in FRAMEWORKS or not is_own(attribute_of(module, "__file__") or "/")
    return is_library and getattr(attribute_of(module, "__spec__"), "name", None) == name


def _is_patched(module: object, own: set[str]) -> bool:
    """Whether the program has put a function or a class of its own into this module."""
    for value in list(getattr(module, "__dict__", {}).values()):
        if type(value) is FunctionType:
            home = value.__globals__.get("__name__")
        else:
            home = vars(value).get("__module__") if issubclass(type(value), type) else None
        if type(home) is str and home.partition(".")[0] in own:
            return True
    return False


class Recorder:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._steps: list[Any] = []
        self._seen: set[str] = set()
        self._lock = threading.RLock()
        self._began = time.monotonic()
        self._module_count = 0
        self._has_told = self._is_done = False
        self._seeded_at = -1
        variables.on_change(self._note_change)
        after_import(
            ["random", "numpy.random"], lambda _, x: _patch.before(x, "seed", self._note_seed)
        )
        # JAX draws from NumPy's generator as it is imported.
        before_import("jax", lambda: self._note_first_use() if seeding.has_numpy_drawn() else None)
        rank.after_step.append(self._after_step)
        rank.checks.append(self._check_slow_start)

    def _is_wanted(self) -> bool:
        return os.environ.get(VARIABLE) == "always" or self._rank.protection_decided

    def _note_imports(self) -> None:
        """sys.modules has them in the order in which their imports ended."""
        modules = sys.modules.copy()
        self._steps += (
            x for x in modules if x not in self._seen and _is_preloadable(x, modules[x])
        )
        self._seen.update(modules)

    def _note_change(self, *change: object) -> None:
        if not self._is_done and len(self._steps) < MOST_STEPS:
            with self._lock:
                self._note_imports()
                self._steps.append(change)

    def _note_seed(self, *_: object, **__: object) -> None:
        if not variables.module_of(sys._getframe(3)).startswith("rollcall."):
            self._note_first_use()

    def _note_first_use(self) -> None:
        if self._seeded_at < 0:
            with self._lock:
                self._note_imports()
                self._seeded_at = len(self._steps)

    def _after_step(self) -> None:
        if not self._is_done and self._is_wanted():
            self._is_done = True
            self._tell()

    def _check_slow_start(self) -> None:
        count, self._module_count = self._module_count, len(sys.modules)
        is_slow = time.monotonic() - self._began > SLOW_START_SECONDS and count == len(sys.modules)
        is_asked = os.environ.get(VARIABLE) == "always" and self._rank.frameworks
        if is_slow and is_asked and not self._has_told:
            self._tell()

    def _tell(self) -> None:
        with self._lock:
            self._has_told = True
            self._note_imports()
            self._rank.link.send({"imports": json.dumps(vars(self._make_plan()))})

    def _make_plan(self) -> Plan:
        modules = sys.modules.copy()
        if patcher := next((name for name in PATCHERS if name in modules), None):
            return Plan(
                [], {}, obstacle=f"{patcher} changes the libraries that are imported after it"
            )
        files = {x: attribute_of(modules[x], "__file__") for x in modules if "." not in x}
        files = {x: file for x, file in files.items() if type(file) is str and x[:2] != "__"}
        own = {"__main__", *(x for x in files if is_own(files[x]) and x not in PRELOADED)}
        steps = self._steps[:MOST_STEPS]
        steps += (
            x for name in FRAMEWORKS if name in steps for x in FIRST_STEP_IMPORTS.get(name, ())
        )
        # A module that is imported after the patch may take the program's version for good.
        for index, step in enumerate(steps):
            if type(step) is str and _is_patched(modules.get(step), own):
                later = steps[index + 1 :]
                ours = [x for x in later if type(x) is not str or x.startswith("rollcall._s")]
                return Plan(steps[: index + 1] + ours, files, self._seeded_at)
        return Plan(steps, files, self._seeded_at)
