"""Imports the frameworks ahead of time, and waits to become a rank of the next generation."""

from __future__ import annotations

import contextlib
import importlib
import os

from ._agent import Link, warn

# What the first step would import. None of these touches a GPU.
EXTRAS = {
    "torch": ["torch._dynamo", "torch.distributed.fsdp", "torch.utils.data"],
    "jax": ["jax.numpy"],
}
# Native code reads these as it loads, out of Python's sight.
READ_NATIVELY = ("OMP_", "MKL_", "OPENBLAS_", "KMP_", "TF_CPP_", "TORCH_CPP_", "ATEN_")


def _import_all(frameworks: list[str]) -> set[str]:
    """Gives the names of the variables that the imports read."""
    read: set[str] = set()
    environment = type(os.environ)
    look_up = environment.__getitem__

    def noting(self: os._Environ[str], name: str) -> str:
        read.add(name)
        return look_up(self, name)

    # A copy of the whole environment reads every variable, and depends on none.
    def copy(self: os._Environ[str]) -> dict[str, str]:
        return {name: look_up(self, name) for name in self}

    original_copy = environment.copy
    environment.__getitem__, environment.copy = noting, copy  # type: ignore[method-assign]
    try:
        for framework in frameworks:
            importlib.import_module(framework)
            for extra in EXTRAS.get(framework, []):
                with contextlib.suppress(Exception):
                    importlib.import_module(extra)
    finally:
        environment.__getitem__ = look_up  # type: ignore[method-assign]
        environment.copy = original_copy  # type: ignore[method-assign]
    return read


def _warn_of_late_settings(read: set[str]) -> None:
    put = os.putenv

    def checking(name: bytes, value: bytes) -> None:
        text = os.fsdecode(name)
        changed = os.environ.get(text) != os.fsdecode(value)
        if changed and (text in read or text.startswith(READ_NATIVELY)):
            warn(f"{text} is read at import, which --preload has done; set it before rollcall")
        put(name, value)

    os.putenv = checking  # type: ignore[assignment]


def stand_by(link: Link, frameworks: list[str]) -> None:
    """Returns with the generation's variables set. The interpreter then starts as it would have."""
    read = _import_all(frameworks)
    link.send({"greeting": {"frameworks": frameworks}})
    while not link.closed:
        for message in link.receive(wait=True):
            if "launch" in message:
                os.environ.update(message["launch"].get("variables", {}))
                return _warn_of_late_settings(read)
    os._exit(0)
