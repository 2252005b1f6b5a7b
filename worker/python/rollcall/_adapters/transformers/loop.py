"""Finds Trainer's loop on the stack, and reads and writes its variables.

Trainer's own resume path is not exact. It works out the epoch from the step, and before release 5.3
it groups a resumed epoch's batches in another way. The loop has also moved between methods. But
every release since 4.46 has the same outline, and this adapter relies only on that:

    callback_handler.on_train_begin(...)
    for epoch in range(epochs_trained, ...):
        callback_handler.on_epoch_begin(...)
        iterator = iter(train_dataloader)
        for each update:
            batches = self.get_batch_samples(iterator, ...)
            for batch in batches:
                step += 1
        callback_handler.on_epoch_end(...)
        self._maybe_log_save_evaluate(...)
"""

from __future__ import annotations

import inspect
import sys
from types import CodeType, FrameType
from typing import Any, Callable

import torch

from rollcall._state.liveness import liveness_of
from rollcall._state.scopes import read_locals, stack, write_local

OLDEST_RELEASE, NEWEST_TESTED = "4.46", "5.27"
FIRST_EPOCH, LOADER, BATCH_NUMBER, UPDATE_NUMBER = (
    "epochs_trained",
    "train_dataloader",
    "step",
    "update_step",
)
# Some releases set this once, in an epoch that goes on from the program's own checkpoint.
SKIPPED_BATCHES = "steps_skipped"
PLAIN = (type(None), bool, int, float, torch.Tensor)
OWN_LOOP = "write the loop with rollcall.protect()"


def _has(code: CodeType, calls: set[str], variables: set[str]) -> bool:
    return calls <= set(code.co_names) and variables <= {*code.co_varnames, *code.co_cellvars}


def _runs_epochs(code: CodeType) -> bool:
    return _has(code, {"on_train_begin", "on_epoch_begin"}, {FIRST_EPOCH, LOADER})


def _runs_steps(code: CodeType) -> bool:
    calls = {"get_batch_samples", "on_epoch_end", "_maybe_log_save_evaluate"}
    return _has(code, calls, {BATCH_NUMBER, UPDATE_NUMBER})


def _code_of(kind: type, name: str) -> CodeType | None:
    """That of the method which does the work, past any override that only calls its base's."""
    methods = (vars(each).get(name) for each in kind.__mro__)
    codes = (inspect.unwrap(each).__code__ for each in methods if inspect.isfunction(each))
    return next((code for code in codes if name not in code.co_names), None)


def _has_outline(kind: type) -> bool:
    """Follows the calls of methods from train()."""
    names, codes = ["train"], []
    for name in names:
        if code := _code_of(kind, name):
            codes.append(code)
            names += (x for x in code.co_names if x not in names and hasattr(kind, x))
    return any(map(_runs_epochs, codes)) and any(map(_runs_steps, codes))


def find_obstacle(base: type, kind: type | None = None) -> str:
    """Why this release's Trainer, or that subclass of it, cannot be followed. Empty if it can."""
    version = sys.modules["transformers"].__version__
    if not _has_outline(base):
        return (
            f"the training loop of transformers {version} is not one that Rollcall knows. Use a "
            f"release from {OLDEST_RELEASE} to {NEWEST_TESTED}, or {OWN_LOOP}"
        )
    if kind and not _has_outline(kind):
        return f"{kind.__name__} has a training loop of its own. Use Trainer's, or {OWN_LOOP}"
    return ""


def _find(is_wanted: Callable[[CodeType], bool]) -> FrameType | None:
    return next((frame for frame in reversed(stack()) if is_wanted(frame.f_code)), None)


def read(name: str) -> Any:
    frame = _find(_runs_steps if name == UPDATE_NUMBER else _runs_epochs)
    assert frame
    return read_locals(frame)[name]


def write(name: str, value: object) -> None:
    """Sets a variable of the loop over the epochs."""
    frame = _find(_runs_epochs)
    assert frame
    write_local(frame, name, value)


def count_batches(count: int) -> None:
    """Makes the loop over the steps take so many more batches to have gone by."""
    frame = _find(_runs_steps)
    assert frame
    write_local(frame, BATCH_NUMBER, read_locals(frame)[BATCH_NUMBER] + count)


class Variables:
    """Those that the loop carries from one step to the next, such as the sum of its losses."""

    def __init__(self) -> None:
        # The state finder keeps and restores this dict.
        self.values: dict[str, Any] = {}
        self._names: frozenset[str] = frozenset()

    def learn_names(self) -> None:
        """Call it while the loop fetches a step's batches."""
        if not self._names and (frame := _find(_runs_steps)):
            self._names = liveness_of(frame.f_code).carried(frame.f_lasti) | {SKIPPED_BATCHES}

    def load(self) -> None:
        frame = _find(_runs_steps)
        found = read_locals(frame) if frame else {}
        self.values.clear()
        self.values.update(
            (x, found[x]) for x in sorted(self._names & found.keys()) if type(found[x]) in PLAIN
        )

    def store(self) -> None:
        """From release 5.3 they live only during an epoch, and there may be none to set."""
        if frame := _find(_runs_steps):
            for name in self.values.keys() & {*frame.f_code.co_varnames}:
                write_local(frame, name, self.values[name])
