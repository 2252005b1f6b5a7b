"""What a resumed fit does about the files of Keras's own callbacks."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable

from rollcall import _patch
from rollcall._adapters.keras.providers import inside, is_keras_3


def _drop_rows_from(path: str, epoch: int, separator: str) -> None:
    """The epochs that will be run again write their rows again."""
    with contextlib.suppress(OSError), open(path, "r+b") as file:
        for line in iter(file.readline, b""):
            number = line.partition(separator.encode())[0]
            if not line.endswith(b"\n") or (number.isdigit() and int(number) >= epoch):
                file.truncate(file.tell() - len(line))
                break


def take_over(
    keras: Any, callbacks: Iterable[Any], epoch: int, patches: contextlib.ExitStack
) -> None:
    """Call it before the hooks that begin training. `epoch` is the first to be run."""
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.CSVLogger):
            # Otherwise it would empty its file.
            patches.callback(_patch.replace(callback, "append", True))
            _drop_rows_from(callback.filename, epoch, callback.sep)
    # The snapshot is exact, and the backup is not.
    if is_keras_3(keras):
        owner, name = keras.callbacks.BackupAndRestore, "_load_model"
    else:
        owner = inside(keras, "distribute.worker_training_state").WorkerTrainingState
        name = "restore"
    patches.callback(_patch.replace(owner, name, lambda _: None))
