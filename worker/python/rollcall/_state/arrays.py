"""Blocks of bytes with a type and a shape: a snapshot's tensors, whichever library has them."""

from __future__ import annotations

import hashlib
import zlib
from typing import Any, Callable, Sequence

# Between epochs, a dataset's large array is checked by a sample of this many elements.
SAMPLED_ELEMENTS = 8192
MOST_UNSAMPLED_BYTES = 4 << 20
MOST_SHA_BYTES = 1 << 18
# The names that safetensors has for the types, by those that the frameworks and NumPy share.
STORED_TYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "complex64": "C64",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class Array:
    """A live array. It is not copied until a snapshot is written."""

    # As safetensors names it.
    dtype = "U8"
    shape: Sequence[int]
    nbytes: int
    # Its type and shape as the program's author would say them, such as "float32 [7, 4]".
    signature = ""
    # Where its memory begins. It changes when the program gives the array other memory.
    address = 0

    def checksum(self, sampled: bool = False) -> object:
        """Depends on the order of the elements too. `sampled` reads SAMPLED_ELEMENTS of them."""
        raise NotImplementedError

    def write_to(self, destination: memoryview) -> None:
        """Writes the elements in row-major order."""
        raise NotImplementedError

    def put_off(self) -> Callable[[], Array | None] | None:
        """If its copy may wait until it is read: what gives it again, unless it has died."""
        return None

    def copy(self) -> Bytes:
        data = bytearray(self.nbytes)
        self.write_to(memoryview(data))
        return Bytes(data, self.dtype, self.shape)


class Bytes(Array):
    """An array whose bytes are in the host's memory, in row-major order."""

    def __init__(self, data: Any, dtype: str = "U8", shape: Sequence[int] | None = None) -> None:
        self.data = memoryview(data)
        self.dtype = dtype
        self.nbytes = self.data.nbytes
        self.shape = [self.nbytes] if shape is None else shape

    def checksum(self, sampled: bool = False) -> object:
        return checksum_of(self.data)

    def write_to(self, destination: memoryview) -> None:
        destination[:] = self.data


def checksum_of(data: Any) -> object:
    view = memoryview(data)
    # CRC-32 is several times as fast, and a change that it misses is as rare as one in 4 billion.
    return zlib.crc32(view) if view.nbytes > MOST_SHA_BYTES else hashlib.sha1(view).digest()
