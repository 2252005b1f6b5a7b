"""Counts a PyTorch program's backward passes and optimizer steps, and reads its losses."""

from __future__ import annotations

import functools
import importlib
import sys
import weakref

from rollcall import _patch
from rollcall._adapters.torch import scalars
from rollcall._adapters.torch.device import own_gpu
from rollcall._watch.rank import Rank, Source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Bounds what is kept if a program makes optimizers without end.
MOST_OPTIMIZERS = 10_000


class StepCounter:
    """Counts one step for each round, in which every optimizer steps at most once.

    The step is counted when the round's first optimizer has stepped.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._first: Callable[[], object] = lambda: None
        # These hold ids, so that no optimizer is kept alive.
        self._round: set[int] = set()
        self._previous_round: set[int] = set()
        self._latest = 0
        self._began = False
        # Set while an optimizer is at work whose adapter counts its steps.
        self.is_muted = False
        # These are as Counter of _snapshot/framework.py describes them.
        self.backwards = self.updates = self.rounds = 0
        self.before_update: Callable[[], None] = lambda: None
        self.expect_loss: list[Callable[[], Callable[[float], None] | None]] = []
        # The first get the optimizer.
        self.on_update: list[Callable[[Any], None]] = []
        self.on_backward: list[Callable[[], None]] = []

    def before_backward(self) -> None:
        self.backwards += 1
        for listener in self.on_backward:
            listener()

    def before_step(self, *_: object) -> None:
        self._began = True
        self.before_update()

    def after_step(self, optimizer: object, *_: object) -> None:
        if not self.is_muted:
            self._count_round(optimizer)
            self._count_update(optimizer)

    def after_scaled_step(self, _: object, optimizer: Any, *__: object, **___: object) -> None:
        """A step that a GradScaler skips never reaches the optimizer, and counts all the same."""
        if not self.is_muted:
            self._count_update(optimizer)

    def _count_update(self, optimizer: object) -> None:
        self.updates += 1
        for listener in self.on_update:
            listener(optimizer)

    def _count_round(self, optimizer: object) -> None:
        key = id(optimizer)
        # A step() that calls its base class's ends twice.
        if key == self._latest and not self._began:
            return
        self._latest, self._began = key, False
        first = self._first()
        if first is not None and key not in self._round and len(self._round) < MOST_OPTIMIZERS:
            self._round.add(key)
            return
        # A newcomer that steps again before the others do has taken over. Its first step was
        # taken for part of their round.
        took_over = (
            first is not None
            and first is not optimizer
            and key in self._round - self._previous_round
        )
        self._first = weakref.ref(optimizer)
        self._previous_round, self._round = self._round, {key}
        self.rounds += 1 + took_over
        self._rank.step(Source.OPTIMIZER, count=1 + took_over)


counter_of = functools.lru_cache(maxsize=None)(StepCounter)


class LossCheck:
    """Takes the scalar on which backward is called for the loss.

    It may be a part or a multiple of the program's loss, so it is checked and not shown.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._counter = counter_of(rank)
        self._scaled = False

    def before_scale(
        self, scaler: object, outputs: object = None, *_: object, **__: object
    ) -> None:
        """A GradScaler raises its scale until something overflows, which may be the loss."""
        self._check(outputs)
        self._scaled = True

    def before_backward(self, tensors: object = None, *_: object, **__: object) -> None:
        self._counter.before_backward()
        if not self._scaled:
            self._check(tensors)
        self._scaled = False

    def _check(self, losses: object) -> None:
        rank = self._rank
        for loss in losses if isinstance(losses, (list, tuple)) else (losses,):
            own_gpu.note(loss)
            if not rank.is_held_by(Source.FRAMEWORK):
                scalars.check_loss(rank, loss, (rank.steps or rank.resumed_at) + 1)
            if receivers := [x for expect in self._counter.expect_loss if (x := expect())]:
                scalars.reader_of(rank).read(loss, functools.partial(_give_to_all, receivers))


def _give_to_all(receivers: list[Callable[[float], None]], value: float) -> None:
    for receive in receivers:
        receive(value)


check_of = functools.lru_cache(maxsize=None)(LossCheck)


def uncompiled(torch: Any, function: Callable[..., None]) -> Callable[..., None]:
    """torch.compile would trace the function, and compile again whenever a count has changed."""

    # PyTorch sets an attribute on what it is given, which a bound method would not allow.
    def unbound(*args: object, **kwargs: object) -> None:
        function(*args, **kwargs)

    disabled = getattr(torch, "_disable_dynamo", lambda same: same)(unbound)

    def call(*args: object, **kwargs: object) -> None:
        # The first call of `disabled` would otherwise spend seconds on this import.
        (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


def _watch_scalers(base: Any, observer: Callable[..., None]) -> None:
    """Subclasses, such as FSDP's, have a scale() of their own."""

    def watch(scaler_type: Any) -> None:
        if "scale" in vars(scaler_type):
            _patch.before(scaler_type, "scale", observer)
        for subclass in scaler_type.__subclasses__():
            watch(subclass)

    def init_subclass(subclass: type, /, **options: object) -> None:
        super(base, subclass).__init_subclass__(**options)
        watch(subclass)

    watch(base)
    _patch.replace(base, "__init_subclass__", classmethod(init_subclass))


def hook(rank: Rank) -> None:
    torch: Any = sys.modules["torch"]
    optimizers = importlib.import_module("torch.optim.optimizer")
    counter, hooks = counter_of(rank), _patch.Observers(rank, "the optimizer's steps")
    optimizers.register_optimizer_step_pre_hook(uncompiled(torch, counter.before_step))
    optimizers.register_optimizer_step_post_hook(uncompiled(torch, hooks.guard(counter.after_step)))
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    _patch.after(scaler, "step", uncompiled(torch, hooks.guard(counter.after_scaled_step)))

    check, hooks = check_of(rank), _patch.Observers(rank, "the loss")
    _patch.before(torch.autograd, "backward", uncompiled(torch, hooks.guard(check.before_backward)))
    _watch_scalers(scaler, uncompiled(torch, hooks.guard(check.before_scale)))
