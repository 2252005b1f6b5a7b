"""Keeps tensors: their elements, their gradients, and which of them share memory."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch

from rollcall._adapters.torch import flat, shards, tensors
from rollcall._adapters.torch import gpu as gpus
from rollcall._adapters.torch.device import own_gpu
from rollcall._adapters.torch.gradients import Gradients
from rollcall._adapters.torch.tensors import TensorArray, local, placements_of
from rollcall._adapters.torch.uploads import Uploads
from rollcall._state.containers import Attributes
from rollcall._state.errors import CannotKeep, SnapshotMismatch
from rollcall._state.provider import DATA, DECLARED, GIVEN, WEIGHT, Phase, Provider, Writer

if TYPE_CHECKING:
    from rollcall._state.arrays import Bytes
    from rollcall._state.restore import Reader

# In the place of a gradient that an optimizer has used, of which it only matters that there is one.
USED = "used"
HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Devices:
    """A new process may have its GPUs under other numbers, and has device meshes of its own."""

    def __init__(self) -> None:
        # The GPU of the first weight that was met.
        self.home: int | None = None
        self._meshes: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        # Those that have been met, by their text.
        self.placements: dict[str, Any] = {}

    def _home(self) -> int:
        """It must not start CUDA: a program may name a GPU that it never uses."""
        if self.home is not None:
            return self.home
        return own_gpu.find(torch.cuda) or 0

    def describe(self, device: Any) -> list[Any]:
        is_numbered = device.type == "cuda" and device.index is not None
        return [device.type, device.index - self._home() if is_numbered else device.index]

    def find(self, kind: str, index: int | None) -> Any:
        return torch.device(
            kind, self._home() + index if kind == "cuda" and index is not None else index
        )

    def describe_whole(self, shard: Any) -> list[Any]:
        """How a DTensor is spread over the ranks."""
        mesh, placements = shard.device_mesh, {repr(each): each for each in shard.placements}
        if mesh not in self._names:
            self._names[mesh] = f"{mesh.mesh_dim_names} {mesh.mesh.tolist()}"
            self._meshes.setdefault(self._names[mesh], mesh)
        self.placements.update(placements)
        return [self._names[mesh], list(map(repr, shard.placements)), shard.shape, shard.stride()]

    def find_successor(self, name: str, tensor: str) -> str:
        """The name of the mesh that takes this one's place in a group of another size."""
        dimensions, _, ranks = name.partition(" [")
        alike = [x for x in self._meshes if x.startswith(f"{dimensions} [")]
        alike = [
            x for x in alike if self._meshes[x].ndim == len(ranks) - len(ranks.lstrip("[")) + 1
        ]
        if len(alike) != 1:
            raise SnapshotMismatch(f"{tensor} is on a device mesh that the program does not have")
        return alike[0]

    def find_mesh(self, name: str, tensor: str) -> Any:
        if name not in self._meshes:
            raise SnapshotMismatch(f"{tensor} is on a device mesh that the program does not have")
        return self._meshes[name]


class _TensorSlots:
    def __init__(self, tensor: Any, reader: Reader) -> None:
        self._tensor, self._reader = tensor, reader

    def __setitem__(self, name: str, value: Any) -> None:
        tensor = self._tensor
        if name == "requires_grad":
            if tensor.is_leaf and tensor.requires_grad != value:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.requires_grad_(value)
        elif name == "grad":
            self._reader.later(Phase.SEQUENCES, lambda: _set_gradient(tensor, value))
        elif name in HOOKS:
            if getattr(tensor, name) is not value:
                setattr(tensor, name, value)
        else:
            Attributes(tensor)[name] = value

    def pop(self, name: str, default: object) -> object:
        return Attributes(self._tensor).pop(name, default)


def _set_gradient(tensor: Any, gradient: Any) -> None:
    """One that is there keeps its memory, to which DDP or a CUDA graph may write."""
    present = tensor.grad
    is_alike = present is not None and not present.is_sparse and present.shape == tensor.shape
    if type(gradient) is str:
        tensor.grad = present.detach().zero_() if is_alike else torch.zeros_like(tensor)
    elif gradient is None or not is_alike or gradient.is_sparse:
        tensor.grad = gradient
    elif gradient is not present:
        local(present).detach().copy_(local(gradient))


def _covers(base: Any, data: Any) -> bool:
    """Whether the elements of `data` are among those of `base`, which has the same storage."""
    if (base.dtype, base.device) != (data.dtype, data.device):
        return False
    if (base.storage_offset(), base.shape, base.stride()) == (
        data.storage_offset(),
        data.shape,
        data.stride(),
    ):
        return True
    last = data.storage_offset() + sum((n - 1) * step for n, step in zip(data.shape, data.stride()))
    return (
        bool(base.is_contiguous())
        and base.storage_offset()
        <= data.storage_offset()
        <= last
        < base.storage_offset() + base.numel()
    )


class TensorProvider(Provider):
    phase = Phase.ARRAYS
    trains = is_array = True
    # PyTorch refuses to convert some modules while anything refers weakly to their tensors.
    weak = False

    def __init__(self, devices: Devices, gradients: Gradients) -> None:
        self._devices, self._gradients = devices, gradients
        self._uploads = Uploads()

    def size_of(self, value: Any) -> int:
        return int(value.numel()) if type(value) in tensors.PLAIN else 0

    def address_of(self, value: Any) -> int:
        data = local(value)
        return int(data.data_ptr()) if tensors.is_dense(data) else 0

    def capture(self, value: Any, writer: Writer) -> None:
        data, context = local(value), writer.context
        is_model = bool(context & GIVEN and (context & WEIGHT or value.requires_grad))
        if not tensors.is_dense(data) and not (type(data) in tensors.PLAIN and data.is_sparse):
            if is_model and not torch.nn.parameter.is_lazy(data):
                raise CannotKeep(
                    f"{writer.name} is a {type(data).__name__} whose bytes cannot be read"
                )
            writer.opaque = True
            return
        if self._devices.home is None and data.is_cuda and is_model:
            self._devices.home = data.device.index
        writer.is_weight = is_model or bool(context & DECLARED and "." not in writer.name)
        writer.always = is_model or bool(context & DECLARED)
        writer.facts = facts = {"dtype": tensors.name_of_dtype(data.dtype), "shape": data.shape}
        self._capture_slots(value, writer)
        if not data.is_cpu:
            facts["device"] = self._devices.describe(data.device)
        if placements_of(value):
            facts["whole"] = self._devices.describe_whole(value)
        facts.update(shards.describe(value))
        if data.is_sparse:
            parts = (data._indices(), data._values())
            facts["sparse"] = [*(each.shape for each in parts), data.is_coalesced()]
            writer.array = TensorArray(
                value, torch.cat([tensors.as_bytes(x.detach()) for x in parts])
            )
        elif not self._capture_view(value, data, writer) or not writer.is_made:
            if not data.is_contiguous():
                facts["stride"] = torch.empty_like(data, device="meta").stride()
            array = writer.array = TensorArray(value)
            array.is_always_kept = writer.always
            array.may_put_off = data.is_floating_point() and data.numel() > 1 and not context & DATA

    def _capture_slots(self, value: Any, writer: Writer) -> None:
        # Its attributes and its gradient are its wrapper's, which has no use for them after a step.
        if id(value) in flat.tensors:
            writer.slots = {"requires_grad": value.requires_grad}
            return
        slots = (
            dict(vars(value)) if type(value) in tensors.PLAIN or not placements_of(value) else {}
        )
        gradient = value.grad if value.is_leaf else None
        walk = writer.walk
        if gradient is not None and id(value) in walk.once(self._gradients.used, walk.thorough):
            gradient = None if gradient.is_sparse else USED
        slots.update(requires_grad=value.is_leaf and value.requires_grad, grad=gradient)
        if slots["requires_grad"]:
            slots.update({x: hooks for x in HOOKS if (hooks := getattr(value, x)) is not None})
        writer.slots = slots

    @staticmethod
    def _capture_view(value: Any, data: Any, writer: Writer) -> bool:
        """A tensor that training has made from, or moved to, another's memory shares it again."""
        if not data.numel():
            return False
        earlier: dict[int, Any] = writer.walk.once(dict)
        address = data.data_ptr()
        storage = address - data.storage_offset() * data.element_size()
        # The largest in this storage, and the largest that begins here.
        bases = (earlier.setdefault(-storage, value), earlier.setdefault(address, value))
        for base in bases if writer.is_made or (writer.has_moved and value is data) else ():
            if base is not value and _covers(local(base), data):
                writer.items = [base]
                writer.facts["view"] = [
                    data.stride(),
                    data.storage_offset() - local(base).storage_offset(),
                ]
                return True
        return False

    def _blank(self, facts: dict[str, Any]) -> Any:
        device = self._devices.find(*facts.get("device", ("cpu", None)))
        options = {"dtype": vars(torch)[facts["dtype"]], "device": device}
        if "sparse" in facts:
            return torch.zeros(facts["shape"], layout=torch.sparse_coo, **options)
        if "stride" in facts:
            return torch.empty_strided(facts["shape"], facts["stride"], **options)
        return torch.empty(facts["shape"], **options)

    def create(self, kind: type, reader: Reader) -> Any:
        facts = reader.facts
        if "view" in facts:
            data = _view_in(reader)
        else:
            data = self._blank(facts)
            if not reader.array() and "sparse" not in facts:
                data.zero_()
        if "whole" in facts:
            return self._as_shard(data, facts["whole"], reader.key)
        return data if kind is torch.Tensor else torch.Tensor._make_subclass(kind, data)

    def _as_shard(self, data: Any, whole: list[Any], name: str) -> Any:
        mesh, texts, shape, stride = whole
        module: Any = (
            sys.modules.get("torch.distributed.tensor") or sys.modules["torch.distributed._tensor"]
        )
        usual = [
            module.Replicate(),
            module.Partial(),
            module.Partial("avg"),
            *map(module.Shard, range(data.dim())),
        ]
        by_text = {**{repr(each): each for each in usual}, **self._devices.placements}
        return module.DTensor.from_local(
            data,
            self._devices.find_mesh(mesh, name),
            [by_text[text] for text in texts],
            run_check=False,
            shape=torch.Size(shape),
            stride=tuple(stride),
        )

    def prepare(self, value: Any, reader: Reader) -> None:
        if reader.has_array and reader.has_moved and local(value) is value and not value.is_sparse:
            self._give_new_memory(value, reader)

    def _give_new_memory(self, value: Any, reader: Reader) -> None:
        blank = self._blank(reader.facts)
        if (blank.shape, blank.dtype) != (value.shape, value.dtype):
            value.grad = None
            if value.is_leaf and not blank.is_floating_point():
                value.requires_grad_(False)
            blank.zero_()
        elif not reader.array():
            blank.copy_(value.detach())
        value.data = blank

    def restore(self, value: Any, reader: Reader) -> None:
        facts, stored = reader.facts, reader.array()
        dtype = vars(torch)[facts["dtype"]]
        with torch.inference_mode(local(value).is_inference()), torch.no_grad():
            if reader.has_array and "sparse" not in facts and local(value) is value:
                is_expanded = any(
                    n > 1 and not step for n, step in zip(value.shape, value.stride())
                )
                if is_expanded or (list(value.shape), value.dtype) != (facts["shape"], dtype):
                    self._give_new_memory(value, reader)
            if "view" in facts and not reader.is_made:
                value.data = _view_in(reader)
            if stored and "sparse" in facts:
                value.copy_(_read_sparse(stored, facts, dtype))
            elif stored:
                self._copy_in(local(value).detach(), stored, dtype, reader)
        reader.fill(_TensorSlots(value, reader))

    def _copy_in(self, target: Any, stored: Bytes, dtype: Any, reader: Reader) -> None:
        is_alike = (target.dtype, list(target.shape)) == (dtype, reader.facts["shape"])
        if (gpu := gpus.gpu_of(target)) and is_alike and tensors.is_plain_memory(target):
            self._uploads.add(gpu, target, stored.data)
            reader.later(Phase.ARRAYS, self._uploads.flush)
        else:
            target.copy_(tensors.read(stored, dtype, reader.facts["shape"]))


def _view_in(reader: Reader) -> Any:
    base, (stride, offset) = local(reader.items([])[0]).detach(), reader.facts["view"]
    return base.as_strided(reader.facts["shape"], stride, base.storage_offset() + offset)


def _read_sparse(stored: Any, facts: dict[str, Any], dtype: Any) -> Any:
    index_shape, value_shape, is_coalesced = facts["sparse"]
    raw, end = (
        tensors.view_of(stored.data, torch.uint8, [stored.nbytes]),
        8 * index_shape[0] * index_shape[1],
    )
    indices = raw[:end].clone().view(torch.int64).view(index_shape)
    values = raw[end:].clone().view(dtype).view(value_shape)
    return torch.sparse_coo_tensor(
        indices, values, facts["shape"], is_coalesced=is_coalesced, check_invariants=True
    )
