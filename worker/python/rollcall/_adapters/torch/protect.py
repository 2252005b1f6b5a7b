"""What a session needs of PyTorch. It has been tested with releases 2.4, 2.11 and 2.16."""

from __future__ import annotations

import functools
import hashlib
import weakref
from typing import TYPE_CHECKING, Any, Callable, Iterable, Sequence

import torch
from torch.utils.data import dataloader

from rollcall import _adapters, _patch
from rollcall._adapters.torch import (
    copying,
    data,
    ddp,
    findings,
    flat,
    generators,
    groups,
    modules,
    settings,
    steps,
    tensor_use,
    tensors,
    watch,
)
from rollcall._adapters.torch.compile_cache import CompileCache
from rollcall._adapters.torch.gradients import Gradients, parameters_of
from rollcall._adapters.torch.tensor_provider import Devices, TensorProvider
from rollcall._adapters.torch.weight_check import WeightCheck
from rollcall._snapshot import framework
from rollcall._snapshot.framework import Counter, Findings, PendingCopy, Transfer

if TYPE_CHECKING:
    from rollcall._snapshot.buffers import Mapping
    from rollcall._snapshot.session import Session
    from rollcall._snapshot.settings import Setting
    from rollcall._snapshot.stored import Stored
    from rollcall._state.arrays import Array
    from rollcall._state.catalog import Catalog
    from rollcall._state.changes import Capture
    from rollcall._state.known import Known
    from rollcall._state.walk import Visit
    from rollcall._watch.rank import Rank

OLDEST_RELEASE = (2, 4)
# The private names that this adapter relies on.
NEEDED = {
    dataloader._BaseDataLoaderIter: ("_next_index", "_reset"),
    dataloader._MultiProcessingDataLoaderIter: ("_get_data", "_next_data"),
    dataloader._SingleProcessDataLoaderIter: ("_next_data",),
    torch.optim.Optimizer: ("_patch_step_function",),
    torch.nn.parallel.DistributedDataParallel: ("_build_params_for_reducer",),
}
# The objects of these modules belong to the process: its compiler, its groups and its devices.
MACHINERY = (
    *("torch._", "torch.amp.autocast_mode.", "torch.autograd.", "torch.backends.", "torch.fx."),
    *("torch.cuda.graphs.", "torch.cuda.streams.", "torch.profiler.", "torch.utils.tensorboard."),
    *("torch.distributed._", "torch.distributed.algorithms.join.", "torch.distributed.checkpoint."),
    *("torch.distributed.device_mesh.", "torch.distributed.distributed_c10d."),
    *("torch.distributed.fsdp._", "torch.distributed.pipelining.", "torch.distributed.tensor."),
    "triton.",
)
# Of the trained weights, so many are sampled to tell whether they have changed.
SAMPLED_WEIGHTS, SAMPLES_OF_A_WEIGHT = 16, 64
# Of each replicated tensor, by which the ranks are compared.
SAMPLES_OF_A_REPLICA = 8


def find_obstacle() -> str:
    """Why this release cannot be protected, as a clause. Empty if it can."""
    version = torch.__version__
    if version < ".".join(map(str, OLDEST_RELEASE)):
        return f"PyTorch {version} is too old. Use 2.4 or later"
    if not all(hasattr(owner, name) for owner, names in NEEDED.items() for name in names):
        return f"PyTorch {version} is laid out in an unknown way. Use 2.4 to 2.16"
    return ""


def _data_of(arrays: Sequence[Array]) -> list[Any]:
    return [each.data for each in arrays if isinstance(each, tensors.TensorArray)]


class PyTorch:
    """The Framework of _snapshot/framework.py. There is one in a process."""

    replaces_arrays = False

    def __init__(self, rank: Rank) -> None:
        self._steps = steps.counter_of(rank)
        self.counter: Counter = self._steps
        self._weight_check = WeightCheck(rank)
        self.weight_check: framework.WeightCheck = self._weight_check
        self._compile_cache = CompileCache(rank)
        self._gradients = Gradients(self._steps)
        self._devices = Devices()
        self._copier = copying.Copier()
        self._optimizers: list[weakref.ref[Any]] = []
        self._sharded: list[weakref.ref[Any]] = []
        self._wrappers: list[tuple[weakref.ref[Any], modules.WrapperProvider]] = []
        # A graph runs no optimizer hook, and may not capture a wait for a copy.
        for name in ("capture_begin", "replay"):
            _patch.before(torch.cuda.CUDAGraph, name, lambda *_, **__: self.counter.before_update())

    def prepare(self, session: Session) -> None:
        self.add_providers(session.catalog)
        data.follow_for(session)

    def add_providers(self, catalog: Catalog) -> None:
        catalog.add_machinery(*MACHINERY)
        catalog.add(torch.Tensor, TensorProvider(self._devices, self._gradients))
        catalog.add(torch.nn.Module, modules.ModuleProvider())
        catalog.add(torch.nn.parallel.DistributedDataParallel, ddp.DdpProvider())
        catalog.add(torch.optim.Optimizer, modules.OptimizerProvider())
        catalog.add(torch.utils.data.Dataset, data.DataProvider())
        catalog.add(torch.utils.data.DataLoader, data.LoaderProvider())
        catalog.add(dataloader._BaseDataLoaderIter, catalog.iterators)
        catalog.is_exhausted = data.is_exhausted
        generators.add_providers(catalog, self._devices)

    def before_walk(self, session: Session) -> None:
        _adapters.add_providers(session.catalog)
        # Of two around one module, the later one is in use.
        for number, wrapper in watch.wrappers():
            modules.wrappers[next(modules.named_modules(wrapper))[1]] = weakref.ref(wrapper)
            provider = session.catalog.handler_of(type(wrapper))
            if isinstance(provider, modules.WrapperProvider) and not provider.find_obstacle(
                wrapper
            ):
                provider.locate_weights(wrapper, f"wrapper {number}")

    def note(self, found: list[Visit]) -> None:
        self._weight_check.note(found)
        objects = [visit.value for visit in found]
        self._optimizers = [weakref.ref(x) for x in objects if isinstance(x, torch.optim.Optimizer)]
        self._sharded = [weakref.ref(x) for x in objects if modules.is_fsdp(x)]
        self._wrappers = [
            (weakref.ref(visit.value), visit.provider)
            for visit in found
            if isinstance(visit.provider, modules.WrapperProvider)
        ]

    def _live_wrappers(self) -> list[tuple[Any, modules.WrapperProvider]]:
        return [(x, provider) for ref, provider in self._wrappers if (x := ref()) is not None]

    def before_restore(self) -> None:
        self._compile_cache.take_up()
        for module in filter(None, (reference() for reference in self._sharded)):
            module.reshard()
        for wrapper, provider in self._live_wrappers():
            provider.drop_gathered(wrapper)

    def sample_weights(self) -> str:
        optimizers = (x for reference in self._optimizers if (x := reference()) is not None)
        weights = [x for optimizer in optimizers for x in parameters_of(optimizer)]
        # Between steps, ZeRO 3's optimizer has no parameters.
        weights = weights or [x for each, _ in self._live_wrappers() for x in each.parameters()]
        weights = [each for each in weights if each.requires_grad]
        chosen = [
            tensors.local(x).detach() for x in weights[:: len(weights) // SAMPLED_WEIGHTS + 1]
        ]
        samples = tensors.samples_of(
            [x for x in chosen if tensors.is_dense(x)], SAMPLES_OF_A_WEIGHT
        )
        digest = hashlib.sha1(b"".join(each.copy().data for each in samples))
        return digest.hexdigest() if weights else ""

    def inspect(self, capture: Capture, unreplicated: bool) -> Findings:
        found = findings.inspect(capture, unreplicated, self._weight_check.was_finite)
        self._copier.note(capture.arrays.values())
        if flat.tensors:
            # The gradients of flat weights are not kept, so none may be waiting for a step.
            is_kept = self._gradients.are_all_used()
        else:
            # A thorough capture has kept the gradients that are in doubt.
            is_kept = capture.thorough or self._gradients.is_decided()
        return found._replace(is_complete=found.is_complete and is_kept)

    def sums_of(self, arrays: Sequence[Array]) -> list[Array]:
        return tensors.sums_of(_data_of(arrays))

    def samples_of(self, arrays: Sequence[Array]) -> list[Array]:
        return tensors.samples_of(_data_of(arrays), SAMPLES_OF_A_REPLICA)

    def pin(self, mapping: Mapping) -> None:
        self._copier.pin(mapping)

    def copy(self, transfers: Sequence[Transfer]) -> PendingCopy | None:
        return self._copier.start(transfers)

    def watch_for_tensor_use(self, on_use: Callable[[], None]) -> Callable[[], None]:
        return tensor_use.watch(on_use)

    def look_ahead_of(self, loader: object) -> int | None:
        return data.look_ahead_of(loader)

    def find_settings(self, objects: Iterable[Known]) -> Iterable[tuple[str, Setting]]:
        return settings.find_settings(objects)

    def describe_data(self, loader: object) -> tuple[int | None, int | None]:
        return settings.describe_data(loader)

    def find_obstacle(self) -> str:
        return groups.find_obstacle()

    def find_doubt(self) -> str:
        return groups.find_doubt()

    def group_timeout(self) -> tuple[float, bool]:
        return groups.find_timeout()

    def migrate(self, stored: Stored) -> Stored:
        from rollcall._adapters.torch.format_1.stored import Format1

        return Format1(stored)

    def reshard(self, stored: Stored) -> Stored:
        from rollcall._adapters.torch.resharding.stored import Resharded

        return Resharded(stored, self._devices)


framework_of = functools.lru_cache(maxsize=None)(PyTorch)
