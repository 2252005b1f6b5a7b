"""Repeats a cold rank's imports under the variables that it had, and notes what they depend on."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys

from rollcall._adapters import holds_gpu_memory
from rollcall._standby import variables
from rollcall._standby.draws import ImportDraws
from rollcall._standby.plan import Plan, attribute_of


def open_files() -> set[str]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{name}"))
    return found


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _import(name: str) -> None:
    """One that fails here will fail in the program too, and show there."""
    module, _, attribute = name.partition(":")
    with contextlib.suppress(Exception):
        imported = importlib.import_module(module)
        if attribute and not hasattr(imported, attribute):
            importlib.import_module(f"{module}.{attribute}")


def _may_read_unseen(name: str) -> bool:
    """Whether the module is a library's first, or is native code."""
    return "." not in name or str(attribute_of(sys.modules[name], "__file__")).endswith(".so")


def _changes_by_module(plan: Plan) -> dict[str, dict[str, str | None]]:
    """For each module, the variables that had been changed when it was imported."""
    found: dict[str, dict[str, str | None]] = {}
    changed: dict[str, str | None] = {}
    for step in plan.steps:
        if type(step) is str:
            found.setdefault(step, changed)
        else:
            changed = {**changed, step[0]: step[1]}
    return found


class TooFar(BaseException):
    """The step of that index has done what only the program itself may, and cannot be undone."""


class Preloaded:
    """Making one does the imports of the first plan. There is a plan for each rank that differs.

    It takes only the first `limit` steps, and raises TooFar if it should have taken fewer.
    """

    def __init__(self, plans: list[Plan], limit: int | None) -> None:
        # The environment of a cold start.
        self.environment = dict(os.environ)
        # For each variable, the modules that have read it while they were imported.
        self.readers: dict[str, set[str]] = {}
        # The changes that some cold rank has made, and the program's that an import relied on.
        self.expected = {tuple(x[:2]) for plan in plans for x in plan.steps if type(x) is not str}
        self.relied_on: set[tuple[str, str | None]] = set()
        # False if a change that is not expected may still be harmless.
        self.is_guarded = True
        # For each step that has imported anything, the variables that were read meanwhile.
        self._reads: dict[str, set[str]] = {}
        # Those of them that may have read more.
        self._native_steps: set[str] = set()
        self._read_unseen: tuple[str, ...] = variables.READ_UNSEEN
        self.draws = ImportDraws()
        # Why the program must start cold instead, as a clause.
        self.obstacle = next(filter(None, (plan.obstacle for plan in plans)), "")
        if not self.obstacle:
            self._import_all(plans[0], limit)
            self.obstacle = next(filter(None, (self._compare(plans[0], x) for x in plans)), "")

    def _import_all(self, plan: Plan, limit: int | None) -> None:
        read: set[str] = set()
        changed: dict[str, str | None] = {}

        def note_read(name: str, module: str) -> None:
            if not module.startswith("rollcall."):
                read.add(name)
                self.readers.setdefault(name, set()).add(module)

        with contextlib.ExitStack() as patches:
            patches.callback(variables.on_read(note_read))
            patches.enter_context(self.draws.noting())
            for index, step in enumerate(plan.steps[:limit]):
                if index == plan.seeded_at:
                    self.draws.stop_repeating()
                if type(step) is not str:
                    _set(step[0], step[1])
                    changed[step[0]] = step[1]
                elif step not in sys.modules:
                    read, known = self._reads.setdefault(step, set()), set(sys.modules)
                    _import(step)
                    if any(map(_may_read_unseen, sys.modules.keys() - known)):
                        self._native_steps.add(step)
                    if not self.draws.can_be_repeated() or holds_gpu_memory():
                        raise TooFar(index)
        if any(path.startswith("/dev/nvidia") for path in open_files()):
            self._read_unseen += ("CUDA_",)
        own = {(x[0], x[1]) for x in plan.steps if type(x) is not str and x[2]}
        for module, changes in _changes_by_module(plan).items():
            self.relied_on.update(x for x in own & changes.items() if self._has_read(module, x[0]))
        # The program will make these changes again.
        for name, value in changed.items():
            if os.environ.get(name) == value:
                _set(name, self.environment.get(name))

    def _compare(self, followed: Plan, plan: Plan) -> str:
        """Why these imports are not what the rank of that plan got, as a clause."""
        for name, file in plan.files.items():
            own = attribute_of(sys.modules.get(name), "__file__")
            if own and name != "sitecustomize" and os.path.realpath(own) != os.path.realpath(file):
                return f"it takes {name} from {file}, and a library would import another {name}"
        ours, theirs = _changes_by_module(followed), _changes_by_module(plan)
        for module in self._reads.keys() & theirs.keys():
            for name, _ in ours[module].items() ^ theirs[module].items():
                if self._has_read(module, name):
                    return f"its ranks give {name} different values, and an import reads that"
        return ""

    def _has_read(self, module: str, name: str) -> bool:
        is_unseen = module in self._native_steps and name.startswith(self._read_unseen)
        return is_unseen or name in self._reads.get(module, ())

    def depend_on(self, name: str) -> bool:
        return name in self.readers or name.startswith(self._read_unseen)
