"""The elements that this process has of one array or variable, as a snapshot's array."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, Callable, Sequence

import numpy

from rollcall._state.arrays import STORED_TYPES, Array
from rollcall._state.provider import GIVEN, Phase, Provider, Writer

if TYPE_CHECKING:
    from rollcall._state.arrays import Bytes


class Sample:
    """The first few elements of some arrays, which may still be on their way from a device."""

    def __init__(self, pieces: Sequence[Any]) -> None:
        self._pieces = pieces

    def is_ready(self) -> bool:
        return True

    def read(self) -> Any:
        """Waits for them. Gives one NumPy array of float64."""
        pieces = [numpy.asarray(each).reshape(-1) for each in self._pieces]
        return numpy.concatenate(pieces, dtype="f8", casting="unsafe")


@functools.lru_cache(maxsize=None)
def _describe(dtype: Any) -> tuple[str, bool]:
    return dtype.name, "float" in dtype.name


class Elements(Array):
    """They are one or more shards of the same shape, which are stored one after the other."""

    # Every process of the job has the same.
    is_replicated = False
    # It is reached from a model or an optimizer, or from whatever else the program has given.
    is_model = False
    # Only if it is cut into shards: the shape of the whole, and where each shard begins.
    whole: Sequence[int] | None = None
    offsets: Sequence[Sequence[int]] = ()
    # Set if no program can change it. It then tells the array from any other.
    identity: object = None
    may_put_off = False

    def __init__(self, source: Any, dtype: Any, shape: Sequence[int], shards: int = 1) -> None:
        self.source, self.numpy_type, self.shard_shape = source, dtype, list(shape)
        self._count = shards
        self.type_name, self.is_float = _describe(dtype)
        self.signature = f"{self.type_name} {self.shard_shape}"
        self.shape = self.shard_shape if shards == 1 else [shards, *shape]
        self.nbytes = math.prod(self.shape) * dtype.itemsize
        # Otherwise it is stored as its bytes.
        self.is_stored_by_type = self.type_name in STORED_TYPES
        if self.is_stored_by_type:
            self.dtype = STORED_TYPES[self.type_name]
        else:
            self.shape = [self.nbytes]

    def fetch(self) -> list[Any]:
        """Each shard as a NumPy array, which may be a view of the framework's own memory."""
        raise NotImplementedError

    @functools.cached_property
    def shards(self) -> list[Any]:
        return self.fetch()

    @property
    def device(self) -> str:
        """The name of the first shard's."""
        return "cpu"

    def begin_fetch(self) -> None:
        """Lets a device copy while others are asked for."""

    def checksum(self, sampled: bool = False) -> object:
        """One that can change is always kept, so there is nothing to compare."""
        return None

    def write_to(self, destination: memoryview) -> None:
        shape = [len(self.shards), *self.shard_shape]
        target = numpy.ndarray(shape, self.numpy_type, destination)
        for index, shard in enumerate(self.shards):
            target[index] = shard

    def put_off(self) -> Callable[[], Array | None] | None:
        return (lambda: self) if self.may_put_off else None

    def facts(self) -> dict[str, Any]:
        several = {"shards": self._count} if self._count > 1 else {}
        return {"dtype": self.type_name, "shape": self.shard_shape, **several}


def read_shards(stored: Bytes, facts: dict[str, Any]) -> Any:
    """A copy, since a framework may keep the memory. Its first axis is the shard."""
    shape = [facts.get("shards", 1), *facts["shape"]]
    return numpy.ndarray(shape, facts["dtype"], stored.data).copy()


class ArrayProvider(Provider):
    """For a framework's array or variable."""

    phase = Phase.ARRAYS
    trains = True

    def elements_of(self, value: Any) -> Elements | None:
        """None if they cannot be read."""
        raise NotImplementedError

    def sample(self, values: Sequence[Any], count: int) -> Sample | None:
        """Of the first `count` elements of each, if they can be read. It does not wait."""
        raise NotImplementedError

    def overwrite(self, value: Any, shards: Any) -> None:
        """Gives it other elements, in place. The first axis of `shards` is the shard."""
        raise NotImplementedError

    def is_trainable(self, value: Any) -> bool | None:
        """None if it does not say."""
        return None

    def write(self, elements: Elements, writer: Writer) -> None:
        writer.array, writer.facts = elements, elements.facts()
        elements.is_model = bool(writer.context & GIVEN)
        elements.may_put_off = (
            elements.is_model and elements.is_float and bool(elements.shard_shape)
        )
