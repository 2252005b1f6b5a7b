"""Makes this interpreter a watched rank, before the program's first line."""

from __future__ import annotations

import atexit
import os
import sys

from . import _rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

FRAMEWORKS = ("torch", "tensorflow", "jax")
# Holds the pid of the interpreter that is the rank, so that its children know that they are not.
OWNER = "ROLLCALL_RANK_PID"


class AfterImport:
    """A finder that finds nothing itself, and hooks each framework once it has been imported."""

    def __init__(self, rank: _rank.Rank) -> None:
        self._rank = rank

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in FRAMEWORKS:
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
            self.hook(name)

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec

    def hook(self, name: str) -> None:
        from . import _agent, _jax, _torch

        if _rank.current is not self._rank or name in self._rank.frameworks:
            return
        self._rank.frameworks.append(name)
        self._rank.greet()
        try:
            if name == "torch":
                _torch.hook(self._rank)
            elif name == "jax":
                _jax.hook()
        except Exception as error:
            _agent.warn(f"cannot see inside this version of {name} ({error!r}); the job runs on")


def _leave() -> None:
    if _rank.current:
        _rank.current.link.close()
    _rank.current = None


def _note_exit() -> None:
    if _rank.current and _rank.current.page.version > 0:
        _rank.current.begin_phase("exiting", _rank.START_UP_SECONDS)


def start() -> None:
    if os.environ.setdefault(OWNER, str(os.getpid())) != str(os.getpid()):
        return
    from . import _agent, _preload

    modules = os.environ.pop("ROLLCALL_STANDBY", None)
    try:
        link = _agent.Link(os.environ["ROLLCALL_AGENT_SOCKET"])
        if modules is not None:
            _preload.stand_by(link, modules.split(","))
        rank = _rank.Rank(_agent.Page(os.environ["ROLLCALL_PROGRESS_PAGE"]), link)
    except BaseException as error:
        _agent.warn(f"cannot watch this process ({error!r})")
        if modules is not None:
            os._exit(1)
        return
    if "ROLLCALL_INTERFACE" in os.environ:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", os.environ["ROLLCALL_INTERFACE"])
    _rank.current = rank
    rank.greet()
    os.register_at_fork(after_in_child=_leave)
    atexit.register(_note_exit)
    finder = AfterImport(rank)
    sys.meta_path.insert(0, finder)
    for name in FRAMEWORKS:
        if name in sys.modules:
            finder.hook(name)
