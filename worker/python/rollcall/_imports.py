"""Acts on a module once the program has imported it, without importing it any sooner."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def after_import(names: Sequence[str], hook: Callable[[str, ModuleType], object]) -> None:
    """Calls `hook` once for each name: at once if that module has been imported already."""
    finder = _Finder(names, hook)
    sys.meta_path.insert(0, finder)
    for name in names:
        # A program forbids an import by putting None there.
        if sys.modules.get(name):
            finder.imported(name, sys.modules[name])


def before_import(name: str, hook: Callable[[], object]) -> None:
    """Calls `hook` whenever the module is looked for."""

    class Watcher:
        @staticmethod
        def find_spec(wanted: str, *_: object) -> None:
            if wanted == name:
                hook()

    sys.meta_path.insert(0, Watcher)


class _Finder:
    """Finds nothing itself, and only wraps the loaders that later finders give."""

    def __init__(self, names: Sequence[str], hook: Callable[[str, ModuleType], object]) -> None:
        self._awaited = set(names)
        self._hook = hook

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or type(spec.loader).__name__ != "SourceFileLoader":
            return spec
        assert spec.loader
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            self.imported(name, module)

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec

    def imported(self, name: str, module: ModuleType) -> None:
        if name in self._awaited:
            self._awaited.remove(name)
            self._hook(name, module)
