"""Tells which gradients are state. Most are not: they have been used, and will be cleared."""

from __future__ import annotations

import weakref
from typing import Any, Iterator

from rollcall._adapters.torch.steps import StepCounter
from rollcall._adapters.torch.tensors import local


def parameters_of(optimizer: Any) -> Iterator[Any]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _first_gradient(optimizer: Any) -> object:
    """It differs once that gradient has been cleared or replaced."""
    gradient = next((x.grad for x in parameters_of(optimizer) if x.grad is not None), None)
    if gradient is None or gradient.is_sparse:
        return None
    return id(gradient), gradient._version, local(gradient)._version


class Gradients:
    def __init__(self, counter: StepCounter) -> None:
        self._counter = counter
        # For each optimizer, the count of backward passes at its last step.
        self._stepped_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        # Those that have taken their first step, with what _first_gradient gave after it.
        self._undecided: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        # Those whose gradients the program lets add up from one step to the next.
        self._uncleared: weakref.WeakSet[Any] = weakref.WeakSet()
        self._first_round = 0
        counter.on_update.append(self._after_update)
        counter.on_backward.append(self._before_backward)

    def _after_update(self, optimizer: Any) -> None:
        if optimizer not in self._stepped_at:
            self._undecided[optimizer], self._first_round = (
                _first_gradient(optimizer),
                self._counter.rounds,
            )
        elif self._undecided and self._counter.rounds > self._first_round:
            # It has stepped again, and no backward pass has added to its gradients.
            self._undecided.pop(optimizer, None)
        self._stepped_at[optimizer] = self._counter.backwards

    def _before_backward(self) -> None:
        while self._undecided:
            optimizer, gradient = self._undecided.popitem()
            if gradient is not None and gradient == _first_gradient(optimizer):
                self._uncleared.add(optimizer)

    def is_decided(self) -> bool:
        """False until it has been seen whether the program clears the gradients that are there."""
        return all(
            first is None or first != _first_gradient(x) for x, first in self._undecided.items()
        )

    def are_all_used(self) -> bool:
        """Whether an optimizer has stepped since the last backward pass."""
        return self._counter.backwards in self._stepped_at.values()

    def used(self, only_if_sure: bool) -> set[int]:
        """The ids of the parameters whose gradients will be cleared before they are needed."""
        undecided = self._undecided if only_if_sure and not self.is_decided() else ()
        return {
            id(each)
            for optimizer, backwards in list(self._stepped_at.items())
            if backwards == self._counter.backwards and optimizer not in self._uncleared
            if optimizer not in undecided
            for each in parameters_of(optimizer)
        }
