"""The Framework of _snapshot/framework.py. A program may use JAX, TensorFlow and Keras at once."""

from __future__ import annotations

import functools
import math
import os
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Sequence

import numpy

from rollcall import _adapters
from rollcall._adapters.compiled import weights
from rollcall._adapters.compiled.elements import Elements
from rollcall._adapters.compiled.weight_check import WeightCheck, is_finite
from rollcall._snapshot import framework
from rollcall._snapshot.framework import LEAST_FROZEN_BYTES, Findings, Timing, Transfer, Untrained
from rollcall._snapshot.settings import Kind, Setting
from rollcall._state.arrays import Array, Bytes
from rollcall._state.errors import SnapshotMismatch

if TYPE_CHECKING:
    from rollcall._snapshot.buffers import Mapping
    from rollcall._snapshot.session import Session
    from rollcall._snapshot.stored import Stored
    from rollcall._state.changes import Capture
    from rollcall._state.known import Known
    from rollcall._state.walk import Visit
    from rollcall._watch.rank import Rank

# Of each replicated array, by which the ranks are compared.
SAMPLES_OF_A_REPLICA = 8


class _Counter:
    """Nothing inside a step can be counted."""

    backwards = updates = rounds = 0

    def __init__(self) -> None:
        self.before_update: Callable[[], None] = lambda: None
        self.expect_loss: list[Callable[[], Callable[[float], None] | None]] = []


def _elements_in(arrays: Iterable[Array]) -> list[Elements]:
    return [each for each in arrays if isinstance(each, Elements)]


def _as_f32(numbers: Any) -> list[Array]:
    with numpy.errstate(all="ignore"):
        return [Bytes(numpy.asarray(numbers, "f4").tobytes(), "F32", [len(numbers)])]


def _place(elements: Elements, name: str) -> dict[str, Any]:
    """Its entry in the index's "weights"."""
    place: dict[str, Any] = {"tensor": name}
    if elements.whole is not None:
        place.update(shape=elements.whole, offsets=elements.offsets)
    elif len(elements.shape) > len(elements.shard_shape):
        # Each device has its own value, and the first one's counts.
        place.update(shape=elements.shard_shape, offsets=[[0] * len(elements.shard_shape)])
    return place


class Compiled:
    """There is one in a process."""

    replaces_arrays = True

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._obstacle = ""
        self.counter: framework.Counter = _Counter()
        self._weights = WeightCheck(rank, self.counter)
        self.weight_check: framework.WeightCheck = self._weights
        # False if it is known that the lines which run again after a fault read no weight.
        self.first_lines_read_weights = True

    def prepare(self, session: Session) -> None:
        self._rank.observe(compares_updates=True)
        self.first_lines_read_weights = True
        self._weights.prepare(session)

    def before_walk(self, session: Session) -> None:
        _adapters.add_providers(session.catalog)
        try:
            _adapters.add_compiled_providers(session)
        except (ImportError, AttributeError) as error:
            self._obstacle = f"one of its libraries is laid out in an unknown way ({error})"

    def note(self, found: list[Visit]) -> None:
        pass

    def before_restore(self) -> None:
        pass

    def sample_weights(self) -> str:
        return self._weights.digest()

    def inspect(self, capture: Capture, unreplicated: bool) -> Findings:
        # The agent judges a replay before it trusts a snapshot.
        self._weights.collect()
        arrays = {name: x for name, x in capture.arrays.items() if isinstance(x, Elements)}
        names = {id(each.source): name for name, each in arrays.items()}
        found = [x for x in self._weights.find() if id(x.elements.source) in names]
        exports: dict[str, dict[str, Any]] = {}
        for each in found:
            if each.elements.is_stored_by_type:
                name = names[id(each.elements.source)]
                exports.setdefault(each.root, {})[each.name] = _place(each.elements, name)
        is_alone = os.environ["WORLD_SIZE"] == "1"
        replicated = {
            name
            for name, each in arrays.items()
            if each.is_model and (each.is_replicated or is_alone) and each.shard_shape
        }
        is_spread = any(each.whole is not None for each in arrays.values() if each.is_model)
        is_apart = not all(x.elements.is_replicated for x in weights.trainable(found))
        return Findings(
            replicated=set() if unreplicated else replicated,
            changed_by_step=set(),
            trained=[names[id(each.elements.source)] for each in self._weights.checked(found)],
            untrained={
                name: Untrained(each.identity, True)
                for name, each in arrays.items()
                if each.identity and each.nbytes >= LEAST_FROZEN_BYTES
            },
            sharded=not is_alone and (is_spread or is_apart or unreplicated),
            reshardable=False,
            exports={"weights": exports},
            is_complete=True,
        )

    def sums_of(self, arrays: Sequence[Array]) -> list[Array]:
        found = _elements_in(arrays)
        for each in found:
            each.begin_fetch()
        return _as_f32([0 if all(map(is_finite, found)) else math.nan])

    def samples_of(self, arrays: Sequence[Array]) -> list[Array]:
        floats = [each for each in _elements_in(arrays) if each.is_float]
        for each in floats:
            each.begin_fetch()
        pieces = [each.shards[0].flat[:SAMPLES_OF_A_REPLICA] for each in floats]
        return _as_f32(numpy.concatenate(pieces, dtype="f8", casting="unsafe")) if pieces else []

    def pin(self, mapping: Mapping) -> None:
        pass

    def copy(self, transfers: Sequence[Transfer]) -> None:
        """All is copied at once, since the next step may reuse the memory of any array.

        A frozen one cannot change, and so needs no comparison with its copy.
        """
        wanted = [each for each in transfers if each.timing is not Timing.NEVER]
        for each in _elements_in(transfer.array for transfer in wanted):
            each.begin_fetch()
        for _, array, mapping, offset, _ in wanted:
            array.write_to(mapping.memory[offset : offset + array.nbytes])

    def watch_for_tensor_use(self, on_use: Callable[[], None]) -> Callable[[], None]:
        """A compiled function reads its arrays unseen, so any line is taken to do so."""
        if self.first_lines_read_weights:
            on_use()
        return lambda: None

    def look_ahead_of(self, loader: object) -> int | None:
        return None

    def find_settings(self, objects: Iterable[Known]) -> Iterator[tuple[str, Setting]]:
        """A step replaces JAX's arrays, so a restore would not notice that a shape has changed."""
        found = [each.elements for each in weights.trainable(self._weights.find())]
        if count := sum(math.prod(x.whole or x.shard_shape) for x in found if x.identity):
            yield "the number of weights", Setting(Kind.RATE, "", f"{count:,}")

    def describe_data(self, loader: object) -> tuple[int | None, int | None]:
        return None, None

    def find_obstacle(self) -> str:
        return self._obstacle

    def find_doubt(self) -> str:
        """A collective that fails raises an exception, and gives no array."""
        return ""

    def group_timeout(self) -> tuple[float, bool]:
        return 0.0, False

    def migrate(self, stored: Stored) -> Stored:
        raise SnapshotMismatch("it is of a PyTorch program")

    reshard = migrate


framework_of = functools.lru_cache(maxsize=None)(Compiled)
