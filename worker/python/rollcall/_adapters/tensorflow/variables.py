"""Providers for TensorFlow's variables and tensors, and for what else a checkpoint would track."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

import numpy
import tensorflow as tf
from tensorflow.python.distribute import values
from tensorflow.python.ops import gen_resource_variable_ops

from rollcall._adapters.compiled.elements import ArrayProvider, Elements, Sample, read_shards
from rollcall._adapters.tensorflow import late_variables
from rollcall._adapters.tensorflow.late_variables import LateVariables, Origin, Waiting
from rollcall._snapshot.packing import pack, unpack
from rollcall._state.arrays import Bytes
from rollcall._state.errors import CannotKeep, Missing
from rollcall._state.provider import COVERED, GIVEN, Phase, Provider, Writer

if TYPE_CHECKING:
    from rollcall._adapters.tensorflow.data import Pipelines
    from rollcall._state.restore import Reader


def _is_numeric(dtype: Any) -> bool:
    return bool(dtype.is_numpy_compatible and dtype != tf.string and not dtype.is_quantized)


def _serialize(tensor: Any) -> bytes:
    content: bytes = tf.io.serialize_tensor(tensor).numpy()
    return content


class _NumpyElements(Elements):
    """Of tensors, or of NumPy arrays, that have been read already."""

    def __init__(self, source: Any, pieces: Sequence[Any]) -> None:
        dtype = numpy.dtype(tf.as_dtype(pieces[0].dtype).as_numpy_dtype)
        super().__init__(source, dtype, pieces[0].shape, len(pieces))
        self._pieces = pieces

    def fetch(self) -> list[Any]:
        # On a CPU this makes no copy. TensorFlow copies a variable that it writes to meanwhile.
        return [numpy.asarray(x._numpy() if tf.is_tensor(x) else x) for x in self._pieces]

    @property
    def device(self) -> str:
        return str(getattr(self._pieces[0], "device", "")).rpartition("/device:")[2]


class _LateSample(Sample):
    """It is read after the next step, so that nothing waits for the GPU."""

    def is_ready(self) -> bool:
        return False


def _read(component: Any) -> Any:
    return gen_resource_variable_ops.read_variable_op(component.handle, component.dtype)


class VariableProvider(ArrayProvider):
    def __init__(self, late: LateVariables, pipelines: Pipelines) -> None:
        self._late, self._pipelines = late, pipelines

    def elements_of(self, value: Any) -> Elements | None:
        """A variable that is summed as it is read, such as a metric's, differs by replica."""
        components = late_variables.components_of(value)
        if not _is_numeric(components[0].dtype):
            return None
        is_mirrored = isinstance(value, values.DistributedVariable) and (
            value.synchronization != tf.VariableSynchronization.ON_READ
        )
        elements = _NumpyElements(value, list(map(_read, components[: 1 if is_mirrored else None])))
        elements.is_replicated = is_mirrored and _spans_workers(value) and elements.is_float
        return elements

    def is_trainable(self, value: Any) -> bool:
        return bool(value.trainable)

    def sample(self, values: Sequence[Any], count: int) -> Sample:
        tensors = [_read(late_variables.components_of(each)[0]) for each in values]
        if all("CPU:" in each.backing_device for each in tensors):
            return Sample([numpy.ravel(each._numpy())[:count].copy() for each in tensors])
        return _LateSample([tf.reshape(each, [-1])[:count] for each in tensors])

    def overwrite(self, value: Any, shards: Any) -> None:
        late_variables.assign(value, shards)

    def capture(self, value: Any, writer: Writer) -> None:
        writer.always = True
        if elements := self.elements_of(value):
            self.write(elements, writer)
            writer.is_weight = bool(writer.context & GIVEN and value.trainable)
        elif value.dtype == tf.string:
            writer.array = Bytes(_serialize(_read(late_variables.components_of(value)[0])))
            writer.facts = {"dtype": "string"}
        else:
            raise CannotKeep(f"{writer.name} is a variable of type {value.dtype.name}")
        writer.facts.update(vars(self._late.origin_of(value)))

    @staticmethod
    def _stored_shards(reader: Reader) -> Any:
        stored = reader.array()
        if stored and reader.facts["dtype"] == "string":
            return numpy.array([tf.io.parse_tensor(bytes(stored.data), tf.string).numpy()], object)
        return read_shards(stored, reader.facts) if stored else None

    def create(self, kind: type, reader: Reader) -> Any:
        """The program makes it, when it gets there."""
        if reader.is_first_reading() and (shards := self._stored_shards(reader)) is not None:
            self._late.expect(Origin(reader.facts["serial"], reader.facts["signature"]), shards)
        raise Missing

    def restore(self, value: Any, reader: Reader) -> None:
        if self._pipelines.is_replayed(value):
            return
        if (shards := self._stored_shards(reader)) is not None:
            late_variables.assign(value, shards)


def _spans_workers(variable: Any) -> bool:
    return bool(variable.distribute_strategy.extended._in_multi_worker_mode())


class WaitingProvider(VariableProvider):
    """A value whose variable has yet to be made goes into the next snapshot too."""

    def elements_of(self, value: Any) -> Elements | None:
        return None

    def capture(self, value: Waiting, writer: Writer) -> None:
        writer.always = True
        if value.shards.dtype == object:
            writer.array, writer.facts = Bytes(_serialize(value.shards[0])), {"dtype": "string"}
        else:
            self.write(_NumpyElements(value, [numpy.asarray(x) for x in value.shards]), writer)
        writer.facts.update(vars(value.origin))

    def restore(self, value: Any, reader: Reader) -> None:
        pass


class LateVariablesProvider(Provider):
    def capture(self, value: LateVariables, writer: Writer) -> None:
        writer.items = list(value.waiting.values())

    def restore(self, value: Any, reader: Reader) -> None:
        pass


class TensorProvider(Provider):
    """A tensor cannot change, so only one that training has made is kept."""

    phase = Phase.ARRAYS
    is_mutable = False

    def capture(self, value: Any, writer: Writer) -> None:
        if not writer.is_made:
            return
        if _is_numeric(value.dtype):
            writer.array = elements = _NumpyElements(value, [value])
            writer.facts = elements.facts()
        elif value.dtype == tf.string:
            writer.array, writer.facts = Bytes(_serialize(value)), {"dtype": "string"}
        else:
            writer.opaque = True

    def create(self, kind: type, reader: Reader) -> Any:
        stored = reader.array()
        if not stored:
            raise Missing
        if reader.facts["dtype"] == "string":
            return tf.io.parse_tensor(bytes(stored.data), tf.string)
        return tf.constant(read_shards(stored, reader.facts)[0])

    def restore(self, value: Any, reader: Reader) -> None:
        pass


class ResourceProvider(Provider):
    """For a lookup table or an iterator, which turns its own state into tensors."""

    phase = Phase.STATE_DICTS
    trains = True

    def capture(self, value: Any, writer: Writer) -> None:
        is_iterator = isinstance(value, tf.data.Iterator)
        if is_iterator and writer.context & COVERED:
            writer.opaque = writer.harmless = True
            return
        advice = "Use iter(run.batches(dataset))" if is_iterator else "Make it ahead of the loop"
        if writer.is_made:
            raise CannotKeep(
                f"the loop has made {writer.name}, which a new process lacks. {advice}"
            )
        try:
            tensors = value._serialize_to_tensors()
        except tf.errors.OpError as error:
            why = error.message.partition("}} ")[2].partition("\n")[0][:200]
            raise CannotKeep(f"TensorFlow cannot save {writer.name} ({why}). {advice}") from None
        state = {name: [each.dtype.name, _serialize(each)] for name, each in tensors.items()}
        writer.array, writer.always = Bytes(pack(state)), True

    def restore(self, value: Any, reader: Reader) -> None:
        if stored := reader.array():
            state = unpack(stored.data).items()
            value._restore_from_tensors(
                {name: tf.io.parse_tensor(content, dtype) for name, (dtype, content) in state}
            )
