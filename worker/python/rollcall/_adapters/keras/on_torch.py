"""The Framework for a Keras fit on PyTorch: PyTorch's own, with the weights under Keras's names."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from rollcall import _adapters
from rollcall._adapters.keras import providers
from rollcall._adapters.torch.protect import PyTorch
from rollcall._adapters.torch.tensors import TensorArray

if TYPE_CHECKING:
    from rollcall._snapshot.framework import Findings
    from rollcall._snapshot.session import Session
    from rollcall._state.changes import Capture


class KerasOnTorch(PyTorch):
    def prepare(self, session: Session) -> None:
        """The fit's Feed follows the data, so the loaders are left alone."""
        self.add_providers(session.catalog)
        self._session = session

    def before_walk(self, session: Session) -> None:
        super().before_walk(session)
        # Those of Keras, and of TensorFlow for tf.data.
        _adapters.add_compiled_providers(session)

    def inspect(self, capture: Capture, unreplicated: bool) -> Findings:
        names = {id(x.tensor): name for name, x in capture.arrays.items() if type(x) is TensorArray}
        exports: dict[str, Any] = {
            root.name: {
                name: {"tensor": names[id(each.value)]}
                for name, each in providers.weights_by_name(root.value).items()
            }
            for group in self._session.given()
            for root in group
        }
        return super().inspect(capture, unreplicated)._replace(exports={"weights": exports})


framework_of = functools.lru_cache(maxsize=None)(KerasOnTorch)
