"""Tells whether a TensorFlow rank trains together with its peers."""

from __future__ import annotations

import importlib

from rollcall import _patch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from rollcall._watch.rank import Rank


def hook(rank: Rank, _: object) -> None:
    def load(name: str) -> Any:
        return importlib.import_module(f"tensorflow.python.{name}")

    seen: set[str] = set()
    hooks = _patch.Observers(rank, "TensorFlow's strategy")
    strategy = load("distribute.collective_all_reduce_strategy").CollectiveAllReduceExtended
    hooks.before(strategy, "__init__", lambda *_, **__: seen.add("strategy"))
    hooks.before(load("training.server_lib").Server, "__init__", lambda *_, **__: seen.add("use"))

    def note_use(extended: Any, *_: object, **__: object) -> None:
        if extended._num_workers > 1:
            seen.add("use")

    # A strategy joins its peers as it is made. A model built outside its scope still trains alone.
    hooks.before(strategy, "_create_variable", note_use)
    hooks.before(strategy, "_reduce_to", note_use)
    contexts = load("eager.context")

    def formed() -> bool:
        context = contexts.context_safe()
        # Parameter servers set the first of these, and DTensor and raw collectives the second.
        connected = getattr(context, "_server_def", None) is not None
        collectives = getattr(context, "_collective_ops_server_def", None) is not None
        return "use" in seen or connected or (collectives and "strategy" not in seen)

    rank.groups["tensorflow"] = formed
