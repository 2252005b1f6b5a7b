"""Finds the first module of a step whose output is not finite."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Iterator

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._pytree import tree_leaves

from rollcall._adapters.torch import tensors


def has_compiled() -> bool:
    """Whether the program has called torch.compile. Disabling it for a function leaves a None."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(map(callable, backends.values()))


def _is_finite(values: object) -> bool:
    found = (tensors.local(x) for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    real = (x for x in found if x.dtype in tensors.SUMMED_TYPES and tensors.is_dense(x))
    return all(each.detach().isfinite().all() for each in real)


class ModuleTrace:
    def __init__(self) -> None:
        # About the last step that was traced, as a clause.
        self.finding = ""
        # The names of those that have given such an output in a good step, as a mask does.
        self._innocent: set[str] = set()
        self._found: dict[str, str] = {}

    @contextlib.contextmanager
    def tracing(self, names: dict[int, str]) -> Iterator[None]:
        """`names` has the modules to look at, by their ids."""

        def check(module: Any, inputs: object, output: object) -> None:
            name = names.get(id(module))
            if not name or name in self._found or not (module.training or torch.is_grad_enabled()):
                return
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return
            if not _is_finite(output):
                source = (
                    "from finite inputs"
                    if _is_finite(inputs)
                    else "from an input that was already so"
                )
                self._found[name] = (
                    f"the first module to give a NaN or an infinity was {name} "
                    f"({type(module).__name__}), {source}"
                )

        self._innocent.update(self._found)
        self._found = {}
        # A hook would change how the model is compiled, and with that the steps' results.
        if has_compiled():
            self.finding = "the model is compiled, so its modules' outputs cannot be seen"
            yield
            return
        with register_module_forward_hook(check):
            yield
        self.finding = next(
            (text for name, text in self._found.items() if name not in self._innocent),
            "every module's output was finite, so it arose in the loss, its gradient or the update",
        )
