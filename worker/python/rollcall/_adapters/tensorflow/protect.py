"""Adds TensorFlow's types to a session. It has been tested with release 2.22."""

from __future__ import annotations

import functools
import importlib
import json
import os
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from rollcall import _patch
from rollcall._adapters.compiled.leader import await_leader
from rollcall._adapters.compiled.owners import OwnerProvider, ownership_of
from rollcall._state.instances import InstanceProvider
from rollcall._state.provider import Provider, Writer
from rollcall._state.values import ValueKind

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session
    from rollcall._state.restore import Reader
    from rollcall._watch.rank import Rank

OLDEST_RELEASE = (2, 16)
# A tf.Module has these beside the attributes that the program gives it.
PRIVATE_TO_MODULES = ("_self_", "_tf_", "_name", "_scope_name")


@functools.lru_cache(maxsize=None)
def find_obstacle(_: object = None) -> str:
    """Why this release cannot be protected, as a clause. Empty if it can."""
    version = tf.__version__
    if tuple(map(int, version.split(".")[:2])) < OLDEST_RELEASE:
        return f"TensorFlow {version} is too old. Use 2.16 or later"
    try:
        for name in ("data", "random_ops", "variables"):
            importlib.import_module(f"{__package__}.{name}")
    except (ImportError, AttributeError):
        return f"TensorFlow {version} is laid out in an unknown way. Use 2.16 to 2.22"
    return ""


def _before_joining(*_: object, **__: object) -> None:
    cluster = json.loads(os.environ.get("TF_CONFIG", "{}")).get("cluster", {})
    for address in (cluster.get("chief") or cluster.get("worker", []))[:1]:
        await_leader(address)


@functools.lru_cache(maxsize=None)
def prepare(rank: Rank, _: object) -> None:
    """What set-up makes must be followed too: its variables, its datasets and its seeds."""
    if not find_obstacle():
        from rollcall._adapters.tensorflow import data, late_variables, random_ops

        late_variables.late_variables()
        data.pipelines()
        random_ops.random_operations()
        strategy = _load("distribute.collective_all_reduce_strategy").CollectiveAllReduceExtended
        _patch.before(strategy, "_initialize_multi_worker", _before_joining)


def _load(name: str) -> Any:
    return importlib.import_module(f"tensorflow.python.{name}")


class _Wrapper(Provider):
    """For an object of TensorFlow's that only leads to one of the program's."""

    is_mutable = False

    def __init__(self, attribute: str) -> None:
        self._attribute = attribute

    def capture(self, value: Any, writer: Writer) -> None:
        writer.items = [getattr(value, self._attribute)]

    def create(self, kind: type, reader: Reader) -> Any:
        return kind(*reader.items([]))

    def restore(self, value: Any, reader: Reader) -> None:
        pass


class _Function(_Wrapper):
    """Its Python function may have variables in its closure."""

    def capture(self, value: Any, writer: Writer) -> None:
        super().capture(value, writer)
        writer.opaque = writer.harmless = writer.is_made


def _follow_session(session: Session) -> None:
    from rollcall._adapters.tensorflow import data, late_variables, random_ops

    late, pipelines = late_variables.late_variables(), data.pipelines()
    operations, rank = random_ops.random_operations(), session.rank
    late.is_restoring = pipelines.is_restoring = lambda: bool(session.stored)
    if late.after_step not in rank.after_step:
        rank.after_step.append(late.after_step)
    first_step = rank.steps_taken

    def on_obstacle(why: str) -> None:
        """What is first traced after a step is taken to be an evaluation."""
        if session.has_baseline and rank.steps_taken == first_step:
            session.leave_gap("tensorflow", why)
            session.say_unprotected(why, is_lasting=True)

    pipelines.on_obstacle = operations.on_obstacle = on_obstacle
    session.catalog.process_state.update({"random operations": operations, "late variables": late})


def add_providers(session: Session, _: object) -> None:
    if find_obstacle():
        return
    from rollcall._adapters.tensorflow import data, late_variables, random_ops, variables

    catalog, late, ownership = (
        session.catalog,
        late_variables.late_variables(),
        ownership_of(session.catalog),
    )
    _follow_session(session)
    lookup, structures = _load("ops.lookup_ops"), _load("trackable.data_structures")
    resources = (
        lookup.MutableHashTable,
        lookup.DenseHashTable,
        _load("data.ops.iterator_ops").OwnedIterator,
    )
    ownership.variable_types += (tf.Variable, *resources)
    ownership.serial_of = lambda x: late.origin_of(x).serial if isinstance(x, tf.Variable) else None
    ownership.pair = late.pair
    catalog.add_machinery("tensorflow.")
    providers: dict[type, Provider | ValueKind] = {
        tf.Variable: variables.VariableProvider(late, data.pipelines()),
        late_variables.Waiting: variables.WaitingProvider(late, data.pipelines()),
        late_variables.LateVariables: variables.LateVariablesProvider(),
        random_ops.RandomOperations: random_ops.RandomOperationsProvider(),
        _load("framework.ops").EagerTensor: variables.TensorProvider(),
        _load("trackable.autotrackable").AutoTrackable: OwnerProvider(
            ownership, PRIVATE_TO_MODULES
        ),
        _load("distribute.input_lib").DistributedIteratorBase: data.DistributedIteratorProvider(),
        _load("distribute.values").PerReplica: InstanceProvider(),
        _load("data.ops.dataset_ops").NumpyIterator: InstanceProvider(),
        _load("eager.def_function").Function: _Function("python_function"),
        structures._DictWrapper: _Wrapper("__wrapped__"),
        structures._TupleWrapper: _Wrapper("__wrapped__"),
        tf.DType: ValueKind("tf type", lambda dtype: [dtype.name], tf.as_dtype),
        **dict.fromkeys(resources, variables.ResourceProvider()),
        **dict.fromkeys(data.DATASETS, data.DatasetProvider()),
    }
    for kind, provider in providers.items():
        catalog.add(kind, provider)
