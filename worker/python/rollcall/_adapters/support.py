"""Says whether this environment can be protected, by the checks that the adapters make in a job."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any, Callable

from rollcall import _adapters


def _check_torch(_: object) -> str:
    return str(_adapters.load("torch.protect:find_obstacle")())


def _check_trainer(module: Any) -> str:
    return str(_adapters.load("transformers.loop:find_obstacle")(module.Trainer))


# By the module to import and to check.
CHECKS: dict[str, Callable[[Any], str]] = {
    "torch": _check_torch,
    "transformers.trainer": _check_trainer,
    "deepspeed": lambda x: _adapters.load("deepspeed.protect:find_obstacle")(x),
    "lightning.pytorch": lambda x: _adapters.load("lightning.protect:find_obstacle")(x),
    "pytorch_lightning": lambda x: _adapters.load("lightning.protect:find_obstacle")(x),
    "jax": lambda x: _adapters.load("jax.protect:find_obstacle")(x),
    "tensorflow": lambda x: _adapters.load("tensorflow.protect:find_obstacle")(x),
    "keras": lambda x: _adapters.load("keras.protect:find_obstacle")(x),
}


def check_environment() -> list[tuple[str, str]]:
    """Each library that is installed, with its release, and a clause if it cannot be protected."""
    found = []
    for name, check in CHECKS.items():
        package = name.partition(".")[0]
        if importlib.util.find_spec(package) is None:
            continue
        try:
            obstacle = check(importlib.import_module(name))
        except Exception as error:
            obstacle = f"it cannot be imported ({error!r})"
        version = getattr(sys.modules.get(package), "__version__", "")
        found.append((f"{package} {version}".strip(), obstacle))
    return found
