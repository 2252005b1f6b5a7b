"""Works out which of a snapshot's tensors are replicated, trained and exported."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterator

import torch

from rollcall._adapters.torch import ddp, flat, modules, shards
from rollcall._adapters.torch.gradients import parameters_of
from rollcall._adapters.torch.tensors import (
    TYPE_NAMES,
    TensorArray,
    is_plain_memory,
    is_sharded,
    local,
    name_of_dtype,
    placements_of,
)
from rollcall._adapters.transformers import pretrained
from rollcall._snapshot.framework import LEAST_FROZEN_BYTES, Findings, Untrained
from rollcall._state.changes import Capture
from rollcall._state.provider import GIVEN


def _replicated(parameters: list[Any], wrappers: list[Any]) -> set[int]:
    """The ids of those that are the same on every rank, by the way in which they are trained."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return set(map(id, parameters)) if os.environ["WORLD_SIZE"] == "1" else set()
    world_size = torch.distributed.get_world_size()
    found = {id(each) for wrapper in wrappers for each in ddp.replicated_by(wrapper)}
    for each in parameters:
        if id(each) in flat.tensors and flat.tensors[id(each)].is_replicated:
            found.add(id(each))
        elif is_sharded(each):
            found.discard(id(each))
        elif world_size == (each.device_mesh.size() if placements_of(each) else 1):
            found.add(id(each))
    return found


def _place(tensor: Any, name: str, piece: flat.Piece | None) -> dict[str, Any]:
    """With where a shard lies in the whole."""
    place: dict[str, Any] = {"tensor": name}
    if tensor.dtype not in TYPE_NAMES:
        place["bytes_of"] = name_of_dtype(tensor.dtype)
    if piece:
        return {**place, "shape": piece.shape, "flat": piece[1:]}
    if not is_sharded(tensor):
        return place
    chunks = tensor.__create_chunk_list__()
    offset = list(chunks[0].offsets) if len(chunks) == 1 else []
    return {**place, "shape": list(tensor.shape), "offset": offset}


def _weights_of(module: Any) -> Iterator[tuple[str, Any, flat.Piece | None]]:
    """Those that its state_dict() would have, without those of its children."""
    members = flat.members.get(module, {}) if flat.members else {}
    for name, each in (*modules.parameters_of(module).items(), *module._buffers.items()):
        is_saved = name not in module._non_persistent_buffers_set and name != "_flat_param"
        if is_saved and name not in members:
            yield name, each, flat.tensors[id(each)].piece if id(each) in flat.tensors else None
    yield from ((name, member.holder(), member.piece) for name, member in members.items())


class Exports:
    """What `rollcall checkpoint export` needs of each module that was given, by its name."""

    def __init__(self, capture: Capture, names: dict[int, str]) -> None:
        self.weights: dict[str, Any] = {}
        self.pretrained: dict[str, Any] = {}
        self.parameters: list[Any] = []
        self._names = names
        self._covered: set[int] = set()
        for visit in capture.reported:
            if not isinstance(visit.value, torch.nn.Module) or not visit.context & GIVEN:
                continue
            if id(next(modules.named_modules(visit.value))[1]) not in self._covered:
                self._add(visit.name, visit.value)

    def _add(self, label: str, root: Any) -> None:
        table, identities = {}, {}
        for prefix, module in modules.named_modules(root):
            self._covered.add(id(module))
            own = modules.parameters_of(module).values()
            self.parameters += (each for each in own if each is not None)
            for name, each, piece in _weights_of(module):
                if id(each) in self._names and not local(each).is_sparse:
                    table[prefix + name] = _place(each, self._names[id(each)], piece)
                    identities[prefix + name] = id(piece or each)
        if not table:
            return
        self.weights[label] = table
        if os.environ.get("RANK", "0") == "0" and (found := pretrained.describe(root, identities)):
            self.pretrained[label] = found


def _untrained(arrays: dict[str, TensorArray], stepped: set[str]) -> dict[str, Untrained]:
    """Any tensor that is not always kept is in the snapshot because it has changed."""
    found = {}
    for name, array in arrays.items():
        if array.is_always_kept and array.nbytes >= LEAST_FROZEN_BYTES and name not in stepped:
            tensor, data = array.tensor, array.data
            if not tensor.requires_grad and (data.is_cpu or data.is_cuda) and is_plain_memory(data):
                # The address is left out, since a program may move frozen weights to and fro.
                stamp = None if data.is_inference() else data._version
                found[name] = Untrained(stamp, isinstance(tensor, torch.nn.Parameter))
    return found


def _follows(state: Any, parameter: Any) -> bool:
    """Whether an optimizer's tensor can be resharded along with its parameter."""
    if id(parameter) in flat.tensors:
        return bool(state.dim() == 0 or state.numel() == local(parameter).numel())
    return bool(state.dim() == 0 or placements_of(state))


def inspect(capture: Capture, unreplicated: bool, was_finite: Callable[[Any], bool]) -> Findings:
    arrays = {name: x for name, x in capture.arrays.items() if isinstance(x, TensorArray)}
    names = {id(x.tensor): name for name, x in arrays.items()}
    found = [visit.value for visit in capture.reported]
    wrappers = [x for x in found if isinstance(x, torch.nn.parallel.DistributedDataParallel)]
    optimizers = [
        x for x in found if isinstance(x, torch.optim.Optimizer) and "param_groups" in vars(x)
    ]
    exports = Exports(capture, names)
    stepped = {id(each): each for optimizer in optimizers for each in parameters_of(optimizer)}
    parameters = [
        each
        for each in {**{id(x): x for x in exports.parameters}, **stepped}.values()
        if id(each) in names
    ]
    alike = set() if unreplicated else _replicated(parameters, wrappers)
    trained = [each for each in parameters if each.requires_grad]

    replicated = {names[id(each)] for each in parameters if id(each) in alike}
    changed_by_step = {names[id(each)] for each in trained if id(each) in stepped}
    # A ZeroRedundancyOptimizer has the state of only some parameters, in an inner optimizer.
    partitioned = [x.optim for x in optimizers if type(x).__name__ == "ZeroRedundancyOptimizer"]
    states_follow = not partitioned
    for optimizer in optimizers:
        is_whole = not any(optimizer is each for each in partitioned)
        for parameter, state in vars(optimizer).get("state", {}).items():
            for each in state.values() if isinstance(state, dict) else ():
                if id(each) in names:
                    changed_by_step.add(names[id(each)])
                    if is_whole and id(parameter) in alike and not is_sharded(each):
                        replicated.add(names[id(each)])
                    elif not _follows(each, parameter):
                        states_follow = False
    # Nothing says that another rank has the same as a weight that is trained outside DDP.
    apart = [each for each in trained if id(each) not in alike]
    spread = [
        x.tensor for x in arrays.values() if placements_of(x.tensor) or id(x.tensor) in flat.tensors
    ]
    apart += (x for x in spread if is_sharded(x) or (id(x) in flat.tensors and id(x) not in alike))
    # Even a DTensor that is whole on every rank belongs to a mesh of one size.
    sharded = bool(
        partitioned or apart or any(placements_of(x) or shards.describe(x) for x in spread)
    )
    return Findings(
        replicated,
        changed_by_step,
        trained=[names[id(x)] for x in trained if was_finite(x)],
        untrained=_untrained(arrays, changed_by_step),
        sharded=sharded,
        reshardable=sharded and states_follow and all(map(shards.describe, apart)),
        exports={"weights": exports.weights, "pretrained": exports.pretrained},
        is_complete=all(map(ddp.is_settled, wrappers)),
    )
