"""Keeps the place of a tf.data pipeline's shuffles, which begin anew with each pass.

A shuffle has a hidden generator, and each new iterator draws its seed from that. So the state of a
dataset is the number of iterators that have been made of it, and a new process makes as many.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import TYPE_CHECKING, Any, Callable, Iterator

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, from_generator_op
from tensorflow.python.distribute import input_lib

from rollcall import _patch
from rollcall._state.arrays import Bytes
from rollcall._state.errors import CannotKeep
from rollcall._state.provider import COVERED, DATA, Provider, Writer

if TYPE_CHECKING:
    from rollcall._state.restore import Reader

DATASETS = (
    dataset_ops.DatasetV2,
    input_lib.DistributedDataset,
    input_lib.DistributedDatasetsFromFunction,
)
PYTHON_OPERATIONS = frozenset(("PyFunc", "PyFuncStateless", "EagerPyFunc"))


def _is_a(stage: Any, *names: str) -> bool:
    return type(stage).__name__.lstrip("_") in (f"{name}Dataset" for name in names)


def _inputs_of(stage: Any) -> list[Any]:
    if isinstance(stage, dataset_ops.DatasetV2):
        return list(stage._inputs())
    inputs = getattr(stage, "_datasets", None) or [getattr(stage, "_original_dataset", None)]
    return [each for each in inputs if isinstance(each, dataset_ops.DatasetV2)]


def stages_of(dataset: Any, past_caches: bool = True) -> list[Any]:
    """The dataset and all that it reads from, the nearest first."""
    stages = {id(dataset): dataset}
    pending = [dataset]
    for stage in pending:
        for each in _inputs_of(stage) if past_caches or not _is_a(stage, "Cache") else ():
            if id(each) not in stages:
                stages[id(each)] = each
                pending.append(each)
    return pending


def _shuffles(dataset: Any, past_caches: bool = False) -> list[Any]:
    stages = stages_of(dataset, past_caches)
    return [x for x in stages if _is_a(x, "Shuffle") and x._reshuffle_each_iteration]


def _graphs_of(stage: Any) -> list[Any]:
    functions = stage._functions() if isinstance(stage, dataset_ops.DatasetV2) else ()
    return [each.function.graph for each in functions]


def _variables_of(stage: Any) -> list[Any]:
    """Those that its functions write to, such as the seeds of random layers."""
    return [x for graph in _graphs_of(stage) for x in graph.variables if x.dtype.is_integer]


def runs_python(dataset: Any) -> bool:
    return any(
        pipelines().state_of(stage).generator is not None
        or any(x.type in PYTHON_OPERATIONS for g in _graphs_of(stage) for x in g.get_operations())
        for stage in stages_of(dataset)
    )


def _shuffles_on_the_way(dataset: Any) -> bool:
    """Whether a finite pass draws further seeds as it goes, so that it must be read to its end."""
    repeats = [x for x in stages_of(dataset, False) if _is_a(x, "Repeat", "Concatenate")]
    is_finite = all(int(getattr(each, "_count", 0)) >= 0 for each in repeats)
    return is_finite and any(map(_shuffles, repeats))


def skipper_of(iterator: Any) -> Callable[[], object]:
    """Gives what drops one batch. A distributed iterator would ask the other workers about each."""
    if not isinstance(iterator, input_lib.DistributedIteratorBase):
        return functools.partial(next, iterator)
    return lambda: [each.get_next_as_optional_list() for each in iterator._iterators]


class StageState:
    def __init__(self) -> None:
        # The passes that the job has made over it, and those that this process has.
        self.passes = self.own_passes = 0
        # What the program has given to from_generator.
        self.generator: object = None
        self.is_filled = False


class Pipelines:
    """There is one in a process. Making it starts to count the passes over every dataset."""

    def __init__(self) -> None:
        # Says whether the process is on its way to a snapshot.
        self.is_restoring: Callable[[], bool] = bool
        # Takes a reason why the job cannot be protected, as a clause.
        self.on_obstacle: Callable[[str], None] = lambda _: None
        # A dataset, and what is called in the place of its `__iter__`, with the true one.
        self.taken_over: tuple[object, Callable[[Callable[[], Any]], Any]] | None = None
        self._replayed: list[weakref.ref[Any]] = []
        self._thread = threading.local()
        for kind in DATASETS:
            _patch.around(kind, "__iter__", self._iterate)
        _patch.around(from_generator_op, "_from_generator", self._from_generator)

    def state_of(self, stage: Any) -> StageState:
        state: StageState = vars(stage).setdefault("_rollcall_state", StageState())
        return state

    def is_replayed(self, variable: object) -> bool:
        """A pipeline reads ahead, so what a snapshot has of its variables is too far on."""
        return self.is_restoring() and any(each() is variable for each in self._replayed)

    def _from_generator(self, make: Callable[..., Any], generator: object, *more: Any) -> Any:
        dataset = make(generator, *more)
        self.state_of(dataset).generator = generator
        return dataset

    @contextlib.contextmanager
    def _uncounted(self) -> Iterator[None]:
        self._thread.is_inside = True
        try:
            yield
        finally:
            self._thread.is_inside = False

    def _iterate(self, make: Callable[[Any], Any], dataset: Any) -> Any:
        if getattr(self._thread, "is_inside", False):
            return make(dataset)
        if not tf.executing_eagerly():
            if _shuffles(dataset):
                self.on_obstacle(
                    "a tf.function iterates over a shuffled dataset, whose order could not be "
                    "repeated. Iterate over run.batches(dataset), and give the function a batch"
                )
            return make(dataset)
        begin = functools.partial(self.begin_pass, dataset)
        taken = self.taken_over
        return taken[1](begin) if taken and taken[0] is dataset else begin()

    def begin_pass(self, dataset: Any) -> Any:
        """Gives an iterator, after those that the job had made before it was restored."""
        stages = stages_of(dataset, past_caches=False)
        with self._uncounted():
            for stage in stages:
                self._catch_up(stage)
            for state in map(self.state_of, stages):
                state.passes = state.own_passes = max(state.passes, state.own_passes) + 1
            if self.is_restoring():
                variables = (x for stage in stages_of(dataset) for x in _variables_of(stage))
                self._replayed += map(weakref.ref, variables)
            return iter(dataset)

    def _catch_up(self, dataset: Any) -> None:
        state, stages = self.state_of(dataset), stages_of(dataset, past_caches=False)
        missing = state.passes - state.own_passes
        if missing <= 0:
            return
        # A cache holds the order of the first pass. Until it is full, each pass would shuffle anew.
        for cache in (x for x in stages if _is_a(x, "Cache") and _shuffles(x, past_caches=True)):
            if not self.state_of(cache).is_filled and _shuffles(dataset):
                self.state_of(cache).is_filled = True
                cache.reduce(0, lambda count, _: count)
        is_read = _shuffles_on_the_way(dataset)
        for _ in range(missing if _shuffles(dataset) else 0):
            for _ in iter(dataset) if is_read else [iter(dataset)]:
                pass
        for each in map(self.state_of, stages):
            each.own_passes += missing


pipelines = functools.lru_cache(maxsize=None)(Pipelines)


class DatasetProvider(Provider):
    is_data = True
    may_be_whole = False

    def capture(self, value: Any, writer: Writer) -> None:
        if writer.is_made:
            if _shuffles(value) and not writer.context & (DATA | COVERED):
                raise CannotKeep(
                    f"the loop has made {writer.name}, a shuffled dataset that a new process would "
                    "lack. Make it ahead of the loop, or in the first lines of an epoch"
                )
            writer.opaque = True
            return
        state = pipelines().state_of(value)
        writer.items = [*_inputs_of(value), *_variables_of(value), state.generator]
        writer.child_context |= DATA
        # It is recorded even if it has not changed, since an earlier record must take it back.
        writer.array, writer.always = Bytes(b"%d" % state.passes), True

    def restore(self, value: Any, reader: Reader) -> None:
        if stored := reader.array():
            pipelines().state_of(value).passes = int(bytes(stored.data))


class DistributedIteratorProvider(Provider):
    def capture(self, value: Any, writer: Writer) -> None:
        writer.opaque = writer.harmless = True
        if not writer.context & (DATA | COVERED):
            raise CannotKeep(
                f"TensorFlow cannot tell the position of {writer.name}, a distributed iterator. "
                "Iterate over run.batches(dataset), and give the step its batch"
            )
