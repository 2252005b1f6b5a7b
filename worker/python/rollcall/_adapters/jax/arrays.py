"""Keeps JAX's arrays: the shards that this process has, and how they lie on the devices.

A step replaces its arrays with new ones, so most that a snapshot has are rebuilt on a restore.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Sequence

import jax
import numpy
from jax._src import core
from jax._src.interpreters import pxla
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from rollcall._adapters.compiled.elements import ArrayProvider, Elements, Sample, read_shards
from rollcall._state.errors import CannotKeep, Missing, SnapshotMismatch
from rollcall._state.provider import GIVEN, Provider, Writer

if TYPE_CHECKING:
    from rollcall._state.restore import Reader


@functools.lru_cache(maxsize=4096)
def _shards_of(sharding: Any, shape: tuple[int, ...]) -> dict[Any, tuple[int, ...]]:
    """Where the shard of each of this process's devices begins."""
    indices = sharding.addressable_devices_indices_map(shape)
    return {device: tuple(each.start or 0 for each in index) for device, index in indices.items()}


class JaxElements(Elements):
    """A shard that several of this process's devices have is stored once."""

    def __init__(self, array: Any) -> None:
        sharding = array.sharding
        self._starts = _shards_of(sharding, array.shape)
        offsets = sorted(set(self._starts.values()))
        super().__init__(array, array.dtype, sharding.shard_shape(array.shape), len(offsets))
        if not sharding.is_fully_replicated:
            self.whole, self.offsets = array.shape, offsets
        is_everywhere = _process_count(sharding) == jax.process_count()
        self.is_replicated = sharding.is_fully_replicated and is_everywhere

    @functools.cached_property
    def _pieces(self) -> list[Any]:
        if self.whole is None:
            return [self.source.addressable_data(0)]
        by_start = {self._starts[x.device]: x for x in self.source.addressable_shards}
        return [by_start[start].data for start in sorted(by_start)]

    @property
    def device(self) -> str:
        return str(next(iter(self._starts), ""))

    def begin_fetch(self) -> None:
        if "shards" not in vars(self):
            for each in self._pieces:
                each.copy_to_host_async()

    def fetch(self) -> list[Any]:
        return [numpy.asarray(each) for each in self._pieces]


@functools.lru_cache(maxsize=4096)
def _process_count(sharding: Any) -> int:
    return len({device.process_index for device in sharding.device_set})


def _place(shards: Any, shape: Sequence[int], sharding: Any, facts: dict[str, Any]) -> Any:
    """The result must be of the same kind as the old array, or the step is compiled again."""
    starts = _shards_of(sharding, tuple(shape))
    offsets = sorted(set(starts.values()))
    if (len(offsets), *sharding.shard_shape(tuple(shape))) != shards.shape:
        raise SnapshotMismatch(
            f"it has an array of shape {list(shape)} that is spread over the devices in another "
            "way. Give each process as many devices as it had"
        )
    kind = core.ShapedArray(tuple(shape), shards.dtype, weak_type=facts.get("is_weak", False))
    return pxla.batched_device_put(
        core.update_aval_with_sharding(kind, sharding),
        sharding,
        [shards[offsets.index(start), ...] for start in starts.values()],
        list(starts),
        committed=not facts.get("is_uncommitted"),
    )


def _describe_placing(array: Any) -> dict[str, Any]:
    flags = {"is_weak": array.weak_type, "is_uncommitted": not array.committed}
    return {name: True for name, is_set in flags.items() if is_set}


@functools.partial(jax.jit, static_argnums=0)
def _heads(count: int, *arrays: Any) -> Any:
    return jax.numpy.concatenate([each.reshape(-1)[:count].astype("float32") for each in arrays])


class _JaxSample(Sample):
    def is_ready(self) -> bool:
        return all(each.is_ready() for each in self._pieces)


class JaxArrayProvider(ArrayProvider):
    is_mutable = False

    def elements_of(self, value: Any) -> Elements | None:
        """The program may still hold an array that it has donated to a step."""
        if value.is_deleted() or not value.sharding.addressable_devices:
            return None
        elements = JaxElements(value)
        elements.identity = id(value)
        return elements

    def sample(self, values: Sequence[Any], count: int) -> Sample | None:
        """The device cuts it out, so that nothing holds an array that the next step donates."""
        if any(each.is_deleted() for each in values):
            return None
        pieces = [each.addressable_data(0) for each in values]
        device = pieces[0].device
        pieces = [each for each in pieces if each.device == device]
        # On a CPU, reading a small array takes less time than starting a computation.
        if device.platform == "cpu" and all(x.size <= 16 * count and x.is_ready() for x in pieces):
            return Sample([numpy.asarray(x).reshape(-1)[:count].astype("f4") for x in pieces])
        return _JaxSample([_heads(count, *pieces)])

    def capture(self, value: Any, writer: Writer) -> None:
        elements, sharding = self.elements_of(value), value.sharding
        if elements is None:
            writer.opaque = writer.harmless = True
            return
        self.write(elements, writer)
        writer.always = bool(writer.context & GIVEN)
        # Only an array that has outlived a step is likely to outlive the next.
        elements.identity = None if writer.is_made else elements.identity
        writer.facts.update(
            _describe_placing(value), whole=value.shape, memory=sharding.memory_kind
        )
        if isinstance(sharding, NamedSharding):
            writer.items, writer.facts["spec"] = [sharding.mesh], list(sharding.spec)
        elif len(sharding.device_set) == 1:
            (device,) = sharding.device_set
            own = jax.local_devices(backend=device.platform)
            writer.facts["device"] = [device.platform, own.index(device)]
        elif writer.is_made:
            raise CannotKeep(
                f"{writer.name} has a {type(sharding).__name__}, which a new process could not "
                "rebuild. Give it a NamedSharding"
            )

    def create(self, kind: type, reader: Reader) -> Any:
        facts, stored = reader.facts, reader.array()
        if not stored:
            raise Missing
        if "spec" in facts:
            spec = PartitionSpec(*(tuple(x) if type(x) is list else x for x in facts["spec"]))
            sharding = NamedSharding(reader.items([])[0], spec, memory_kind=facts["memory"])
        else:
            platform, index = facts["device"]
            devices = jax.local_devices(backend=platform)
            sharding = SingleDeviceSharding(
                devices[index % len(devices)], memory_kind=facts["memory"]
            )
        return _place(read_shards(stored, facts), facts["whole"], sharding, facts)

    def restore(self, value: Any, reader: Reader) -> None:
        """One of the baseline is as set-up has made it, and that may have loaded another."""
        if not reader.is_made and (stored := reader.array()):
            facts = reader.facts
            if (list(value.shape), value.dtype.name) != (facts["whole"], facts["dtype"]):
                raise SnapshotMismatch(
                    f"{reader.key} is {facts['dtype']} {facts['whole']} in the snapshot, and "
                    f"{value.dtype.name} {list(value.shape)} in the program"
                )
            self.overwrite(value, read_shards(stored, facts))

    def overwrite(self, value: Any, shards: Any) -> None:
        value._replace_with(_place(shards, value.shape, value.sharding, _describe_placing(value)))


class MeshProvider(Provider):
    """A mesh that set-up has made stands for the new process's, whichever devices that has."""

    is_mutable = may_be_whole = False

    def capture(self, value: Any, writer: Writer) -> None:
        if writer.is_made:
            platform = value.devices.flat[0].platform
            numbers = {device: index for index, device in enumerate(jax.devices(platform))}
            own = jax.local_devices(backend=platform)
            is_local = set(value.devices.flat) <= set(own)
            writer.facts = {
                "platform": platform,
                "is_local": is_local,
                "devices": [own.index(x) if is_local else numbers[x] for x in value.devices.flat],
                "of": len(own if is_local else numbers),
                "shape": value.devices.shape,
                "names": value.axis_names,
                "types": [each.name for each in value.axis_types],
            }

    def create(self, kind: type, reader: Reader) -> Any:
        facts = reader.facts
        platform = facts["platform"]
        known = jax.local_devices(backend=platform) if facts["is_local"] else jax.devices(platform)
        if len(known) != facts["of"]:
            raise SnapshotMismatch(
                f"it has a mesh over {facts['of']} devices, and not {len(known)}"
            )
        devices = numpy.array([known[index] for index in facts["devices"]]).reshape(facts["shape"])
        types = tuple(jax.sharding.AxisType[name] for name in facts["types"])
        return Mesh(devices, tuple(facts["names"]), axis_types=types)

    def restore(self, value: Any, reader: Reader) -> None:
        pass
