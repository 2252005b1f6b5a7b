"""Follows who reads and changes environment variables, on which an import may depend."""

from __future__ import annotations

import os
import sys

from rollcall import _patch
from rollcall._adapters import PRELOADED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

# Native code reads these as it loads, or a library looks through all variables for them.
READ_UNSEEN = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NUMEXPR_", "ATEN_", "ONEDNN_", "DNNL_"),
    *("TORCH_CPP_", "PYTORCH_", "TF_CPP_", "TF_ENABLE_", "ARROW_", "TQDM_", "FSSPEC_"),
)
_BEHIND_ENVIRON = ("os", "collections.abc", "_collections_abc")
_HOOKS = ("rollcall._link.interface", "rollcall._patch", __name__)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and module_of(frame) in (*_BEHIND_ENVIRON, *_HOOKS):
        frame = frame.f_back
    return frame


def _is_importing_library(frame: FrameType | None) -> bool:
    while frame:
        if frame.f_code.co_name == "<module>" and module_of(frame).partition(".")[0] in PRELOADED:
            return True
        frame = frame.f_back
    return False


def on_change(listener: Callable[[str, str | None, bool], None]) -> None:
    """`listener` gets the name, the new value, and whether the program itself makes the change.

    What a preloaded library sets as it is imported is left out, since its import repeats that.
    """

    def changing(name: bytes | str, value: bytes | str | None = None) -> None:
        text, new = os.fsdecode(name), None if value is None else os.fsdecode(value)
        caller = _caller()
        package = module_of(caller).partition(".")[0]
        is_change = os.environ.get(text) != new
        if is_change and package != "rollcall" and not _is_importing_library(caller):
            listener(text, new, package not in PRELOADED)

    _patch.before(os, "putenv", changing)
    _patch.before(os, "unsetenv", changing)


def on_read(listener: Callable[[str, str], None]) -> Callable[[], object]:
    """`listener` gets the name, and the module that reads it. Gives what ends this."""

    # A line that goes through every variable, as to copy them, depends on none in particular.
    sweeps: set[tuple[object, int]] = set()

    def sweeping(_: object) -> None:
        caller = _caller()
        sweeps.add((caller.f_code, caller.f_lineno))

    def reading(_: object, name: bytes | str) -> None:
        caller = _caller()
        if (caller.f_code, caller.f_lineno) not in sweeps:
            listener(os.fsdecode(name), module_of(caller))

    undo = [
        _patch.before(type(os.environ), name, observer)
        for name, observer in (("__iter__", sweeping), ("__getitem__", reading))
    ]
    return lambda: [each() for each in undo]
