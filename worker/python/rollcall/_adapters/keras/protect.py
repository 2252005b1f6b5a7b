"""Protects an unedited `fit`. It has been tested with Keras 3.16 and tf_keras 2.22.

A boundary is where the fit is about to fetch a batch. After a fault the fit starts as a fresh one
does, at the snapshot's epoch. That epoch's first hooks run again, and then the state is restored.
"""

from __future__ import annotations

import contextlib
import inspect
from typing import TYPE_CHECKING, Any, Callable

from rollcall import _adapters, _patch
from rollcall._adapters import choice
from rollcall._snapshot.gate import open_session
from rollcall._watch import rank as ranks

if TYPE_CHECKING:
    from rollcall._snapshot.framework import Framework

OLDEST_KERAS_3 = (3, 11)


def hook(rank: ranks.Rank, keras: Any) -> None:
    is_running = False

    def fit(method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        # A fit that a callback or a protected loop calls is a part of the outer one's step.
        if is_running or ranks.current is not rank or rank.is_held_by(ranks.Source.LOOP):
            return method(model, *args, **kwargs)
        call = inspect.signature(method).bind(model, *args, **kwargs)
        call.apply_defaults()
        framework, obstacle = _framework_for(rank, keras)
        obstacle = obstacle or find_obstacle(keras) or _find_obstacle(model, call.arguments)
        session = open_session(rank, framework, "Model.fit()", obstacle)
        if not session:
            return method(model, *args, **kwargs)
        from rollcall._adapters.keras.fit import Fit

        is_running = True
        try:
            with contextlib.ExitStack() as patches:
                patches.callback(session.close)
                Fit(session, keras, model, call.arguments, patches)
                return method(*call.args, **call.kwargs)
        finally:
            is_running = False

    _patch.around(keras.Model, "fit", fit)


def _framework_for(rank: ranks.Rank, keras: Any) -> tuple[Framework, str]:
    if keras.backend.backend() != "torch":
        return choice.compiled_framework(rank)
    framework = _adapters.load("keras.on_torch:framework_of")(rank)
    return framework, _adapters.load("torch.protect:find_obstacle")()


def find_obstacle(keras: Any) -> str:
    """Why this release cannot be protected, as a clause. Empty if it can."""
    release = tuple(int(x) for x in keras.__version__.split(".")[:2] if x.isdigit())
    if keras.__name__ == "keras" and release < OLDEST_KERAS_3:
        return f"Keras {keras.__version__} is too old. Use 3.11 or later, or tf_keras"
    return ""


def _find_obstacle(model: Any, arguments: dict[str, Any]) -> str:
    if getattr(getattr(model, "distribute_strategy", None), "_should_use_with_coordinator", False):
        return "its variables are on parameter servers. Use MultiWorkerMirroredStrategy"
    if getattr(model, "autotune_steps_per_execution", False):
        return "steps_per_execution is tuned by the clock. Give it a number"
    has_workers = arguments.get("workers", 1) > 1 or arguments.get("use_multiprocessing")
    if has_workers and hasattr(arguments["x"], "__next__"):
        return "several workers read one generator, in no fixed order. Give fit workers=1"
    return ""
