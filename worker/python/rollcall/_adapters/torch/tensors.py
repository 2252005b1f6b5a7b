"""A tensor as a snapshot's array, and its checksum."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any, Callable, Sequence

import torch

from rollcall._adapters.torch import flat
from rollcall._state.arrays import SAMPLED_ELEMENTS, STORED_TYPES, Array, Bytes, checksum_of

# A tensor of any other type is stored as its bytes.
TYPE_NAMES = {
    getattr(torch, own): name for own, name in STORED_TYPES.items() if hasattr(torch, own)
}
TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
SUMMED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Being odd, it keeps equal changes to a whole row from cancelling out in 32 bits.
CHECKSUM_COLUMNS = 1021
ROW_BYTES = 4 * CHECKSUM_COLUMNS
# Up to this size, the bytes themselves are hashed on the host.
MOST_HASHED_BYTES = 1 << 16


def local(tensor: Any) -> Any:
    """The elements that this rank has."""
    if id(tensor) in flat.tensors:
        return flat.tensors[id(tensor)].elements_of(tensor)
    return tensor if type(tensor) in PLAIN else getattr(tensor, "_local_tensor", tensor)


PLAIN = (torch.Tensor, torch.nn.Parameter)


def placements_of(tensor: Any) -> Sequence[Any]:
    return () if type(tensor) in PLAIN else getattr(tensor, "placements", ())


def is_sharded(tensor: Any) -> bool:
    return any(not placement.is_replicate() for placement in placements_of(tensor))


def is_dense(data: Any) -> bool:
    """Whether it has an element for each index, in memory that can be read."""
    is_special = type(data) not in PLAIN and (
        data._python_dispatch or torch.nn.parameter.is_lazy(data)
    )
    return (
        not (is_special or data.is_quantized or data.is_meta or data.is_nested)
        and data.layout == torch.strided
    )


def name_of_dtype(dtype: Any) -> str:
    return str(dtype).partition(".")[2]


def is_plain_memory(data: Any) -> bool:
    """Whether its memory holds its elements as they are stored in a snapshot."""
    return bool(data.is_contiguous() and not data.is_conj() and not data.is_neg())


def as_bytes(data: Any) -> Any:
    return data.resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)


def view_of(memory: memoryview, dtype: Any, shape: Sequence[int]) -> Any:
    if not memory.nbytes:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def read(stored: Bytes, dtype: Any, shape: Sequence[int]) -> Any:
    if dtype in TYPE_NAMES:
        return view_of(stored.data, dtype, shape)
    return (
        view_of(stored.data, torch.uint8, [-1 if stored.nbytes else 0])
        .clone()
        .view(dtype)
        .view(shape)
    )


def _hash_on_host(data: Any) -> object:
    data = data.cpu()
    return checksum_of(
        (ctypes.c_char * data.nbytes).from_address(data.data_ptr()) if data.nbytes else b""
    )


def in_memory_order(data: Any) -> Any:
    """Without the repeats of an expanded tensor, and with no copy of one that is only permuted."""
    if data.is_contiguous():
        return data
    order = sorted(
        (-stride, size) for stride, size in zip(data.stride(), data.shape) if stride or not size
    )
    return data.as_strided([size for _, size in order], [-stride for stride, _ in order])


def checksum(data: Any, sampled: bool = False) -> object:
    """Sums the rows and the columns of the bits, on the tensor's device, and hashes those sums."""
    line = in_memory_order(data).reshape(-1)
    raw = as_bytes(line[:: line.numel() // SAMPLED_ELEMENTS | 1] if sampled else line)
    if raw.nbytes <= MOST_HASHED_BYTES:
        return _hash_on_host(raw)
    start = -raw.storage_offset() % 4
    words, rest = _as_rows(raw[start:])
    sums = [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    return _hash_on_host(torch.cat([raw[:start], *sums, rest]))


def _as_rows(raw: Any) -> tuple[Any, Any]:
    """The whole rows of these bytes as words, and the bytes that are left over."""
    end = raw.nbytes - raw.nbytes % ROW_BYTES
    return raw[:end].view(torch.int32).view(-1, CHECKSUM_COLUMNS), raw[end:]


def column_sums(data: Any) -> list[Any]:
    """A checksum in pieces of bytes. It is the same on any device, and for a row-major copy."""
    raw = as_bytes(data)
    if raw.nbytes < ROW_BYTES:
        return [raw]
    words, rest = _as_rows(raw.clone() if raw.storage_offset() % 4 else raw)
    return [words.sum(0, dtype=torch.int32).view(torch.uint8), rest]


class TensorArray(Array):
    # It may be left uncopied until the program reads a tensor, and is then held weakly.
    may_put_off = False
    # It is kept whether it has changed or not, as a model's weights are.
    is_always_kept = False

    def __init__(self, tensor: Any, data: Any = None) -> None:
        """`data` has the elements to store, if they are not simply the tensor's own."""
        self.tensor = tensor
        own = local(tensor)
        if data is None:
            data, self.address = own.detach(), own.data_ptr()
        shape = list(own.shape)
        self.signature = f"{name_of_dtype(own.dtype)} {shape}"
        if placements := placements_of(tensor):
            self.signature = f"a shard of {self.signature} ({', '.join(map(str, placements))})"
        if data.dtype not in TYPE_NAMES:
            data = data.view(torch.uint8) if data.element_size() == 1 else as_bytes(data)
        self.data = data
        self.dtype, self.shape = TYPE_NAMES[self.data.dtype], list(self.data.shape)
        self.nbytes = self.data.numel() * self.data.element_size()

    def checksum(self, sampled: bool = False) -> object:
        """The version tells of most writes that a sample misses."""
        version = self.data._version if sampled and not self.data.is_inference() else None
        return checksum(self.data, sampled), version

    def write_to(self, destination: memoryview) -> None:
        view_of(destination, self.data.dtype, self.shape).copy_(self.data)

    def put_off(self) -> Callable[[], Array | None] | None:
        if not self.may_put_off:
            return None
        reference = weakref.ref(self.tensor)
        return lambda: None if (tensor := reference()) is None else TensorArray(tensor)


def _gather(tensors: Sequence[Any]) -> list[Array]:
    """As F32, in one array for each device and type, so that nothing waits for another device."""
    groups: dict[Any, list[Any]] = {}
    for each in tensors:
        groups.setdefault((each.device, each.dtype), []).append(each.reshape(-1))
    return [TensorArray(torch.cat(group).float()) for group in groups.values()]


def sums_of(tensors: Sequence[Any]) -> list[Array]:
    summed = (each for each in tensors if each.dtype in SUMMED_TYPES)
    # Times zero, a sum that is finite stays so as F32, and one that is not becomes NaN.
    return _gather(
        [x.sum() * 0 if x.dtype == torch.float64 else x.sum(dtype=torch.float32) for x in summed]
    )


def samples_of(tensors: Sequence[Any], count: int) -> list[Array]:
    ordered = (in_memory_order(each) for each in tensors if each.dtype in SUMMED_TYPES)
    return _gather(
        [x.as_strided([n], [x.numel() // n]) for x in ordered if (n := min(x.numel(), count))]
    )
