"""Makes the state of TensorFlow's stateful random operations something that a snapshot can keep.

Such an operation, as in tf_keras's Dropout, keeps a Philox counter inside its kernel, where nothing
can read it. In a protected process it is replaced with the stateless operation, and a counter of
our own that advances as the kernel's would. So it gives the same numbers as without Rollcall.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from typing import TYPE_CHECKING, Any, Callable, Iterator

import numpy
import tensorflow as tf
from tensorflow.python.data.ops import structured_function
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import random_seed, tensor_util
from tensorflow.python.ops import gen_random_ops, resource_variable_ops
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for
from tensorflow.python.saved_model import save_context

from rollcall import _patch
from rollcall._state import seeds
from rollcall._state.provider import Provider, Writer

if TYPE_CHECKING:
    from rollcall._state.restore import Reader

# Each stateful operation, with its stateless twin and the arguments that the two share.
OPERATIONS = {
    "random_uniform": ("StatelessRandomUniformV2", ("shape", "dtype")),
    "random_standard_normal": ("StatelessRandomNormalV2", ("shape", "dtype")),
    "truncated_normal": ("StatelessTruncatedNormalV2", ("shape", "dtype")),
    "random_uniform_int": ("StatelessRandomUniformIntV2", ("shape", "minval", "maxval")),
}
# The functions that ask for a seed for one of those, for a dataset, or for nothing.
KNOWN_CALLERS = frozenset(
    ("random_uniform", "random_normal", "truncated_normal", "get_seed", "dummy_rng_step")
)
PHILOX = 1
# A kernel moves its counter on by this much for each number that it gives.
COUNTS_FOR_EACH_NUMBER = 256
MOST_SEED = 2**31 - 1


class _Thread(threading.local):
    # Its operations run in a tf.data pipeline, where each iterator has kernels of its own.
    is_in_pipeline = False
    # They are about to be rewritten for tf.vectorized_map, which knows only the stateful ones.
    is_vectorized = False
    # Operations in a pipeline get seeds too.
    seeds_pipelines = False
    # The program has given the latest operation a seed of its own.
    has_own_seed = False


class RandomOperations:
    """There is one in a process. Making it replaces the operations."""

    def __init__(self) -> None:
        # Takes a reason why the job cannot be protected, as a clause.
        self.on_obstacle: Callable[[str], None] = lambda _: None
        # One variable for each traced operation: its key, and the two halves of its counter.
        self.traced: list[Any] = []
        # Eager operations share a kernel if they have the same type and seeds.
        self.eager: dict[str, int] = {}
        # How many operations that had no seed have been given one.
        self.seeded = 0
        self._thread = _Thread()
        _patch.around(random_seed, "get_seed", self._get_seed)
        _patch.before(context, "set_global_seed", lambda _: self.eager.clear())
        for name in OPERATIONS:
            _patch.around(gen_random_ops, name, functools.partial(self._draw, name))
        wrapper = structured_function.StructuredFunctionWrapper
        _patch.around(wrapper, "__init__", functools.partial(self._call_with, "is_in_pipeline"))
        _patch.around(parallel_for, "pfor", functools.partial(self._call_with, "is_vectorized"))
        _patch.around(ConcreteFunction, "_trackable_children", self._add_counters)

    @contextlib.contextmanager
    def _setting(self, flag: str) -> Iterator[None]:
        before = getattr(self._thread, flag)
        setattr(self._thread, flag, True)
        try:
            yield
        finally:
            setattr(self._thread, flag, before)

    def _call_with(
        self, flag: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._setting(flag):
            return function(*args, **kwargs)

    def seeding_pipelines(self) -> contextlib.AbstractContextManager[None]:
        """Only for a pipeline that gets one iterator: with a seed, each would draw the same."""
        return self._setting("seeds_pipelines")

    def _new_seeds(self) -> tuple[int, int]:
        self.seeded += 1
        return seeds.seed_for("tensorflow") % MOST_SEED + 1, self.seeded

    def _is_replaced(self) -> bool:
        if tf.executing_eagerly():
            # Another thread is a pipeline's, whose draws come in no fixed order with ours.
            return threading.current_thread() is threading.main_thread()
        is_apart = self._thread.is_in_pipeline or self._thread.is_vectorized
        is_function = tf.compat.v1.executing_eagerly_outside_functions()
        return is_function and not is_apart and not save_context.in_save_context()

    def _get_seed(self, get_seed: Callable[[Any], Any], own_seed: Any) -> Any:
        found, thread, is_eager = get_seed(own_seed), self._thread, tf.executing_eagerly()
        thread.has_own_seed = own_seed is not None
        if found[0] is None:
            is_wanted = thread.seeds_pipelines or (is_eager and self._is_replaced())
            return self._new_seeds() if is_wanted else found
        caller = sys._getframe(2).f_code.co_name
        is_unknown = caller not in KNOWN_CALLERS and self._is_replaced()
        if (is_unknown or thread.is_vectorized) and (thread.has_own_seed or not is_eager):
            self.on_obstacle(
                f"it calls TensorFlow's {caller}, whose random state cannot be read. Use one of "
                "tf.random's stateless operations, with a seed from a tf.random.Generator"
            )
        return found

    def _draw(
        self, operation: str, stateful: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        twin, names = OPERATIONS[operation]
        given = {**dict(zip(names, args)), **kwargs}
        key, high = given.get("seed") or 0, given.get("seed2") or 0
        if not self._is_replaced() or len(args) > len(names) or tf.is_tensor(high):
            return stateful(*args, **kwargs)
        shared = {name: given[name] for name in names}
        shape = shared["shape"] = tf.convert_to_tensor(shared["shape"])
        if tf.executing_eagerly():
            kernel = f"{operation} {given.get('dtype')!r} {shape.dtype.name} {key} {high}"
            state = self._advance_eager(kernel, key, high, shape)
        else:
            state = self._advance_traced(operation, key, high, shape)
        return getattr(tf.raw_ops, twin)(
            key=state[0], counter=state[1], alg=PHILOX, name=given.get("name"), **shared
        )

    def _advance_eager(self, kernel: str, key: int, high: int, shape: Any) -> Any:
        count = 0
        if self._thread.has_own_seed:
            count = self.eager.get(kernel, 0)
            self.eager[kernel] = count + COUNTS_FOR_EACH_NUMBER * int(shape.numpy().prod())
        key, high = (key, high) if key or high else self._new_seeds()
        return numpy.array([key], "u8"), numpy.array([count, high], "u8")

    def _advance_traced(self, operation: str, key: int, high: int, shape: Any) -> Any:
        """The name lets a new process find the counter, though it traces in another order."""
        known = tensor_util.constant_value_as_shape(shape)
        sizes = "x".join(map(str, known.as_list() if known.rank else ()))
        name = f"{operation}.{key}.{high}.{sizes}"
        key, high = (key, high) if key or high else self._new_seeds()
        with tf.init_scope(), tf.name_scope("rollcall/"):
            # This class is made by no variable creator, so no strategy mirrors it.
            counter = resource_variable_ops.ResourceVariable(
                [key, 0, high], trainable=False, dtype=tf.int64, name=name
            )
        self.traced.append(counter)
        # Reading it after the update leaves no doubt about their order.
        step = tf.reduce_prod(tf.cast(shape, tf.int64)) * tf.constant(
            [0, COUNTS_FOR_EACH_NUMBER, 0], tf.int64
        )
        state = tf.bitcast(counter.assign_add(step) - step, tf.uint64)
        return state[:1], state[1:]

    def _add_counters(
        self,
        method: Callable[..., Any],
        function: Any,
        save_type: Any = "checkpoint",
        **kwargs: Any,
    ) -> Any:
        """A SavedModel must hold every variable that its functions use."""
        children = method(function, save_type, **kwargs)
        if save_type == "checkpoint":
            return children
        captured = set(map(id, function.captured_inputs))
        used = [each for each in self.traced if id(each.handle) in captured]
        return {**children, **{f"random_counter_{i}": each for i, each in enumerate(used)}}


random_operations = functools.lru_cache(maxsize=None)(RandomOperations)


class _Fields:
    def __init__(self, operations: RandomOperations) -> None:
        self._operations = operations

    def __setitem__(self, name: str, value: object) -> None:
        setattr(context.context() if name[0] == "_" else self._operations, name, value)

    def pop(self, name: str, default: object) -> object:
        return default


class RandomOperationsProvider(Provider):
    def capture(self, value: RandomOperations, writer: Writer) -> None:
        # After tf.random.set_seed, this generator gives each eager operation its second seed.
        own = {name: getattr(context.context(), name, None) for name in ("_seed", "_rng")}
        writer.slots = {**own, "eager": value.eager, "seeded": value.seeded}
        writer.items = list(value.traced)

    def restore(self, value: RandomOperations, reader: Reader) -> None:
        reader.fill(_Fields(value))
