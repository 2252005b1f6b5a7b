"""Gives a variable its stored value as the program makes it.

An optimizer makes its slots in its first step, and a layer may make its weights there. In a new
process that step comes after the restore. So the stored values wait, and each goes to the next new
variable that has the same name, type and shape.
"""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.checkpoint import restore
from tensorflow.python.distribute import values
from tensorflow.python.eager.polymorphic_function.polymorphic_function import (
    UnliftedInitializerVariable,
)
from tensorflow.python.ops import resource_variable_ops

from rollcall import _patch

# The attribute of a variable that holds its Origin.
ORIGIN = "_rollcall_origin"


def components_of(variable: Any) -> list[Any]:
    """One plain variable for each of this process's replicas."""
    # Under mixed precision, tf_keras wraps its variables.
    variable = vars(variable).get("_variable", variable)
    is_distributed = isinstance(variable, values.DistributedVariable)
    return list(variable._values) if is_distributed else [variable]


def assign(variable: Any, shards: Any) -> None:
    """It talks to no other worker. A single shard goes to every replica."""
    with tf.init_scope():
        for component, shard in zip(components_of(variable), itertools.cycle(shards)):
            with tf.device(component.device):
                tf.raw_ops.AssignVariableOp(resource=component.handle, value=tf.constant(shard))


class Origin:
    """When and as what a variable was made. A restored variable has that of the old process's."""

    def __init__(self, serial: int, signature: str) -> None:
        self.serial, self.signature = serial, signature


class Waiting:
    """A stored value that has no variable yet."""

    def __init__(self, origin: Origin, shards: Any) -> None:
        self.origin, self.shards = origin, shards


def _without_numbers(signature: str) -> str:
    """Keras numbers the names of its objects, and a new process may have made fewer."""
    return re.sub(r"_\d+(?=[/ ])", "", signature)


class LateVariables:
    """There is one in a process. Making it starts to number the variables."""

    def __init__(self) -> None:
        self.waiting: dict[int, Waiting] = {}
        # While this is true, lines are run again on the way to the snapshot. Only a model that
        # they build takes stored values: any other variable of theirs is one that they always make.
        self.is_restoring: Callable[[], bool] = bool
        self._last_serial = 0
        self._by_serial: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # The values that were given in this step, for the other replicas of their variables.
        self._just_given: dict[int, Any] = {}
        # The second is for a variable that a tf.function makes. If that has a value when the trace
        # ends, it is not initialized again.
        for kind in (resource_variable_ops.ResourceVariable, UnliftedInitializerVariable):
            _patch.after(kind, "__init__", self._after_making)
        _patch.after(values.DistributedVariable, "__init__", self._after_distributing)
        self._ignores_checkpoints = False
        _patch.around(restore.CheckpointPosition, "restore", self._restore_from_checkpoint)

    def origin_of(self, variable: Any) -> Origin:
        first = components_of(variable)[0]
        if ORIGIN not in vars(first):
            self._last_serial += 1
            shape = first.shape.as_list() if first.shape.rank is not None else None
            signature = f"{first.name.partition(':')[0]} {first.dtype.name} {shape}"
            setattr(first, ORIGIN, Origin(self._last_serial, signature))
            self._by_serial[self._last_serial] = variable
        origin: Origin = vars(first)[ORIGIN]
        return origin

    def expect(self, origin: Origin, shards: Any) -> None:
        """Takes the stored value of a variable that set-up has not made."""
        self._last_serial = max(self._last_serial, origin.serial)
        self._ignores_checkpoints = True
        # Set-up may have made it all the same, and left it where no walk could find it.
        variable = self._by_serial.get(origin.serial)
        if variable is not None and self.origin_of(variable).signature == origin.signature:
            assign(variable, shards)
        else:
            self.waiting[origin.serial] = Waiting(origin, shards)

    def pair(self, serial: int, variable: Any) -> None:
        """This is the variable that had that number, though it was made in another way."""
        waiting = self.waiting.get(serial)
        is_variable = isinstance(variable, tf.Variable)
        if waiting and is_variable and variable.shape.is_compatible_with(waiting.shards.shape[1:]):
            del self.waiting[serial]
            setattr(components_of(variable)[0], ORIGIN, waiting.origin)
            self._by_serial[serial] = variable
            self._just_given[serial] = waiting.shards
            assign(variable, waiting.shards)

    def after_step(self) -> None:
        self._just_given, self._ignores_checkpoints = {}, False

    def _after_making(self, variable: Any, *_: object, **__: object) -> None:
        is_first = ORIGIN not in vars(variable) and "/replica_" not in variable.name
        if not is_first or not tf.compat.v1.executing_eagerly_outside_functions():
            return
        signature = self.origin_of(variable).signature
        if not self.waiting or (self.is_restoring() and not variable.trainable):
            return
        for simplify in (str, _without_numbers):
            wanted = simplify(signature)
            alike = [x for x, y in self.waiting.items() if simplify(y.origin.signature) == wanted]
            if alike:
                return self.pair(min(alike), variable)

    def _after_distributing(self, variable: Any, *_: object, **__: object) -> None:
        origin = vars(components_of(variable)[0]).get(ORIGIN)
        if origin:
            self._by_serial[origin.serial] = variable
            if origin.serial in self._just_given:
                assign(variable, self._just_given[origin.serial])

    def _restore_from_checkpoint(
        self, method: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """Set-up may have loaded an older checkpoint, whose values wait for variables too."""
        if not self._ignores_checkpoints:
            method(*args, **kwargs)


late_variables = functools.lru_cache(maxsize=None)(LateVariables)
