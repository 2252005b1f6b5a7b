"""The WeightCheck of _snapshot/framework.py."""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterator, Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from rollcall._adapters.torch import modules, scalars, tensors, watch
from rollcall._adapters.torch.gradients import parameters_of
from rollcall._adapters.torch.module_trace import ModuleTrace
from rollcall._snapshot.bad_steps import spread
from rollcall._state.provider import GIVEN

if TYPE_CHECKING:
    from rollcall._state.walk import Visit
    from rollcall._watch.rank import Rank

# After each step, so many parameters are read, each up to so many elements.
SAMPLED_WEIGHTS, SAMPLED_ELEMENTS = 8, 4096
# Under DDP the gradients of so many small parameters are summed before they are combined. A NaN
# that arises in a backward pass reaches the gradients of all earlier layers.
WATCHED_GRADIENTS, MOST_GRADIENT_ELEMENTS = 8, 1 << 16
# The sums of the last few steps, since a GPU's sample is read some steps late.
STEPS_KEPT = 128


def _elements_of(parameter: Any) -> Any:
    """This rank's. None if there are none that could be NaN."""
    data = tensors.local(parameter).detach()
    has_any = data.dtype in tensors.SUMMED_TYPES and tensors.is_dense(data) and data.numel()
    return data if has_any and data.untyped_storage().nbytes() else None


def _is_capturing(tensor: Any) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


class _GradientSums:
    """One sum for each of the last steps, on one device.

    They share one tensor. A small tensor that outlives its step splits a free block of the heap,
    so that the next step's large gradients no longer fit there and take new memory.
    """

    def __init__(self, device: Any) -> None:
        self._sums = torch.zeros(STEPS_KEPT, dtype=torch.float32, device=device)
        self._steps: list[int | None] = [None] * STEPS_KEPT

    def add(self, step: int, gradient: Any) -> None:
        slot = step % STEPS_KEPT
        if self._steps[slot] != step:
            self._steps[slot] = step
            self._sums[slot].zero_()
        self._sums[slot].add_(gradient.detach().sum(dtype=torch.float32))

    def is_bad(self, step: int) -> bool:
        slot = step % STEPS_KEPT
        return self._steps[slot] == step and not math.isfinite(self._sums[slot].item())


class WeightCheck:
    """It holds no parameter or module alive."""

    def __init__(self, rank: Rank) -> None:
        self._reader = scalars.reader_of(rank)
        self._roots: list[tuple[str, weakref.ref[Any]]] = []
        self._optimizers: list[weakref.ref[Any]] = []
        self._sampled: Sequence[weakref.ref[Any]] = ()
        # The parameters that were not finite at the baseline, and whether each had a NaN.
        self._never_finite = WeakIdKeyDictionary()
        self._step = 0
        self._gradient_sums: dict[Any, _GradientSums] = {}
        self._gradient_hooks: list[Any] = []
        self._trace = ModuleTrace()

    def note(self, found: list[Visit]) -> None:
        self._optimizers = [
            weakref.ref(x.value) for x in found if isinstance(x.value, torch.optim.Optimizer)
        ]
        self._roots = []
        covered: set[int] = set()
        for visit in found:
            module = visit.value
            if isinstance(module, torch.nn.Module) and visit.context & GIVEN:
                inner = [each for _, each in modules.named_modules(module)]
                if id(inner[0]) not in covered:
                    self._roots.append((visit.name, weakref.ref(module)))
                    covered.update(map(id, inner))

    def _modules(self) -> Iterator[tuple[str, Any]]:
        """Each with a name that ends in a dot."""
        for label, reference in self._roots:
            if (root := reference()) is not None:
                yield from modules.named_modules(root, f"{label}.")

    def _parameters(self) -> list[tuple[str, Any]]:
        found = {
            id(each): (prefix + name, each)
            for prefix, module in self._modules()
            for name, each in modules.parameters_of(module).items()
            if each is not None
        }
        for optimizer in filter(None, (reference() for reference in self._optimizers)):
            for index, each in enumerate(parameters_of(optimizer)):
                found.setdefault(id(each), (f"the optimizer's parameter {index}", each))
        return [(name, each) for name, each in found.values() if each.requires_grad]

    def was_finite(self, parameter: Any) -> bool:
        return not self._never_finite or parameter not in self._never_finite

    def _not_finite(self) -> Iterator[tuple[str, Any, Any]]:
        """Each with its name and its elements. A sum takes no memory, but may overflow."""
        found = [(*each, _elements_of(each[1])) for each in self._parameters()]
        found = [each for each in found if each[2] is not None and not _is_capturing(each[2])]
        sums = [data.sum(dtype=torch.float32) for *_, data in found]
        for each, total in zip(found, sums):
            if not math.isfinite(total.item()) and not each[2].isfinite().all():
                yield each

    def take_baseline(self) -> None:
        self._never_finite = WeakIdKeyDictionary()
        for _, parameter, data in self._not_finite():
            self._never_finite[parameter] = bool(data.isnan().any())
        parameters = [each for _, each in self._parameters() if self.was_finite(each)]
        local = [each for each in parameters if _elements_of(each) is not None]
        self._sampled = list(map(weakref.ref, spread(local, SAMPLED_WEIGHTS)))
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()
        if any(
            isinstance(x, torch.nn.parallel.DistributedDataParallel) for _, x in watch.wrappers()
        ):
            small = [
                each
                for each in local
                if type(each) in tensors.PLAIN and each.numel() <= MOST_GRADIENT_ELEMENTS
            ]
            # DDP keeps these nodes alive, and combines a gradient only after its node has run.
            for each in spread(small, WATCHED_GRADIENTS):
                node = torch.autograd.graph.get_gradient_edge(each).node
                self._gradient_hooks.append(node.register_prehook(self._sum_gradient))

    def _sum_gradient(self, gradients: Sequence[Any]) -> None:
        if torch.compiler.is_compiling():
            return
        gradient = gradients[0]
        if type(gradient) is torch.Tensor and not (gradient.is_sparse or _is_capturing(gradient)):
            if gradient.device not in self._gradient_sums:
                self._gradient_sums[gradient.device] = _GradientSums(gradient.device)
            self._gradient_sums[gradient.device].add(self._step, gradient)

    def begin_step(self, step: int) -> None:
        self._step = step

    def had_bad_gradient(self, step: int) -> bool:
        return any(sums.is_bad(step) for sums in self._gradient_sums.values())

    def read_sample(self, receive: Callable[[float], None]) -> None:
        pieces: list[Any] = []
        for parameter in (reference() for reference in self._sampled):
            data = None if parameter is None else _elements_of(parameter)
            if data is not None and (not pieces or data.device == pieces[0].device):
                pieces.append(tensors.in_memory_order(data).reshape(-1)[:SAMPLED_ELEMENTS])
        if pieces and not _is_capturing(pieces[0]):
            # Times zero, only a value that is not finite leaves anything, and no sum overflows.
            self._reader.read(torch.cat(pieces).mul_(0).sum(), receive)

    def find_bad(self) -> tuple[str, str] | None:
        found = [
            (name, str(data.device))
            for name, parameter, data in self._not_finite()
            if self.was_finite(parameter)
            or (not self._never_finite[parameter] and data.isnan().any())
        ]
        self._reader.collect()
        return found[0] if found else None

    def tracing_modules(self) -> ContextManager[object]:
        return self._trace.tracing({id(each): name[:-1] for name, each in self._modules()})

    def describe_bad_module(self) -> str:
        return self._trace.finding

    @contextlib.contextmanager
    def discarding_update(self) -> Iterator[None]:
        buffers = [x for _, module in self._modules() for x in module._buffers.values()]
        saved = [(x, x.detach().clone()) for x in buffers if x is not None and tensors.is_dense(x)]
        with register_optimizer_step_pre_hook(_step_without_gradients):
            yield
        for buffer, content in saved:
            if buffer.shape == content.shape:
                buffer.detach().copy_(content)


def _step_without_gradients(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """An optimizer passes over a parameter that has no gradient. A closure may yet compute some."""

    def clear() -> None:
        for parameter in parameters_of(optimizer):
            parameter.grad = None

    def clearing(closure: Any) -> Any:
        def call() -> Any:
            loss = closure()
            clear()
            return loss

        return call if callable(closure) and closure is not optimizer else closure

    clear()
    return tuple(map(clearing, args)), {name: clearing(each) for name, each in kwargs.items()}
