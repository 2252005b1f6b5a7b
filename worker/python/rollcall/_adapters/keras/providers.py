"""Providers for the layers, optimizers, metrics and callbacks of Keras 3 and of tf_keras."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from rollcall._adapters.compiled.elements import ArrayProvider, Elements, Sample
from rollcall._adapters.compiled.owners import OwnerProvider, Ownership, ownership_of
from rollcall._state.containers import Attributes
from rollcall._state.errors import CannotKeep
from rollcall._state.instances import InstanceProvider
from rollcall._state.provider import Opaque, Phase, Provider, Slots, Writer

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session
    from rollcall._state.catalog import Catalog
    from rollcall._state.restore import Reader

# These callbacks only write files or the terminal, and begin anew with each process.
OUTPUT_CALLBACKS = ("BackupAndRestore", "CSVLogger", "ProgbarLogger", "TensorBoard")
SEED_GENERATOR = "global_seed_generator"


def back_end_of(keras: Any) -> str:
    name: str = keras.backend.backend()
    return name


def is_keras_3(keras: Any) -> bool:
    return hasattr(keras, "ops")


def inside(keras: Any, name: str) -> Any:
    """One of its private modules."""
    return importlib.import_module(f"{keras.__name__}.src.{name}")


def weights_by_name(layer: Any) -> dict[str, Any]:
    """Sorted, the names are in the order of get_weights(). A path alone need not be unique."""
    is_built = layer.built or hasattr(layer, "path")
    weights = layer.weights if is_built else []
    names = (getattr(each, "path", None) or each.name.partition(":")[0] for each in weights)
    return {f"{i:05}.{name}": each for i, (name, each) in enumerate(zip(names, weights))}


class LayerProvider(OwnerProvider):
    reported = True

    def __init__(self, ownership: Ownership, keras: Any) -> None:
        super().__init__(ownership)
        self._back_end, self._is_keras_3 = back_end_of(keras), is_keras_3(keras)

    def weights_of(self, value: Any) -> Mapping[str, Any]:
        found = weights_by_name(value)
        if self._is_keras_3 and self._back_end == "tensorflow":
            return {name: each._value for name, each in found.items()}
        return found

    def also_held_by(self, value: Any) -> dict[str, Any]:
        """A TorchModuleWrapper makes variables only of its module's parameters."""
        is_wrapper = type(value).__name__ == "TorchModuleWrapper"
        return dict(value.module.named_buffers()) if is_wrapper else {}


class JaxVariableProvider(ArrayProvider):
    """For a variable of Keras 3 that holds a JAX array, which each step replaces."""

    phase = Phase.OBJECTS

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # While a fit runs the variables are empty, and the fit has their arrays.
        self.find_in_fit: Callable[[Any], Any] = lambda _: None

    def _array_of(self, variable: Any) -> Any:
        return self.find_in_fit(variable) if variable._value is None else variable._value

    def _provider_of(self, array: Any) -> Any:
        return self._catalog.handler_of(type(array))

    def elements_of(self, value: Any) -> Elements | None:
        array = self._array_of(value)
        provider = self._provider_of(array)
        return provider.elements_of(array) if isinstance(provider, ArrayProvider) else None

    def is_trainable(self, value: Any) -> bool:
        return bool(value.trainable)

    def sample(self, values: Sequence[Any], count: int) -> Sample | None:
        arrays = list(map(self._array_of, values))
        if any(each is None for each in arrays):
            return None
        sample: Sample | None = self._provider_of(arrays[0]).sample(arrays, count)
        return sample

    def overwrite(self, value: Any, shards: Any) -> None:
        self._provider_of(value._value).overwrite(value._value, shards)

    def capture(self, value: Any, writer: Writer) -> None:
        if writer.is_made:
            raise CannotKeep(
                f"training has made {writer.name}. Build the model and the optimizer first"
            )
        writer.slots = {"_value": value._value}

    def slots_of(self, value: Any) -> Slots:
        return Attributes(value)


class TorchVariableProvider(Provider):
    """For a variable of Keras 3 that holds a tensor, which is changed in place."""

    def capture(self, value: Any, writer: Writer) -> None:
        if writer.is_made:
            raise CannotKeep(
                f"training has made {writer.name}. Build the model and the optimizer first"
            )
        writer.items = [value._value]
        writer.child_context = writer.context

    def restore(self, value: Any, reader: Reader) -> None:
        pass


class GlobalSeed:
    """Keras 3 makes this generator at the first random operation that has no seed."""

    def __init__(self, keras: Any) -> None:
        self.keras, self.globals = keras, inside(keras, "backend.common.global_state")


class GlobalSeedProvider(Provider):
    def capture(self, value: GlobalSeed, writer: Writer) -> None:
        generator = value.globals.get_global_attribute(SEED_GENERATOR)
        if generator is not None:
            state = value.keras.ops.convert_to_numpy(generator.state.value).tolist()
            writer.state, writer.facts = bool, state

    def restore(self, value: GlobalSeed, reader: Reader) -> None:
        generator = value.globals.get_global_attribute(SEED_GENERATOR)
        if generator is None:
            generator = value.keras.random.SeedGenerator(0, name=SEED_GENERATOR)
            value.globals.set_global_attribute(SEED_GENERATOR, generator)
        generator.state.assign(reader.facts)


class _DataProvider(InstanceProvider):
    is_data = True


def add_providers(session: Session, keras: Any) -> None:
    catalog, ownership = session.catalog, ownership_of(session.catalog)
    catalog.add_machinery(f"{keras.__name__}.src.")
    owners = [keras.metrics.Metric, keras.optimizers.Optimizer]
    if not is_keras_3(keras):
        # A compiled model has its losses and its metrics in containers.
        container = inside(keras, "engine.compile_utils").Container
        owners += [keras.optimizers.legacy.Optimizer, container]
    else:
        owners.append(keras.random.SeedGenerator)
        catalog.add(GlobalSeed, GlobalSeedProvider())
        catalog.process_state["keras seed"] = GlobalSeed(keras)
        if back_end_of(keras) == "tensorflow":
            owners.append(inside(keras, "backend").Variable)
        else:
            is_jax = back_end_of(keras) == "jax"
            kind = inside(keras, "backend").Variable
            ownership.variable_types += (kind,)
            catalog.add(kind, JaxVariableProvider(catalog) if is_jax else TorchVariableProvider())
    for kind in owners:
        catalog.add(kind, OwnerProvider(ownership))
    catalog.add(keras.layers.Layer, LayerProvider(ownership, keras))
    catalog.add(keras.callbacks.Callback, InstanceProvider(skipped=("params", "model", "_model")))
    catalog.add(keras.utils.Sequence, _DataProvider())
    for name in OUTPUT_CALLBACKS:
        catalog.add(getattr(keras.callbacks, name), Opaque(harmless=True))
