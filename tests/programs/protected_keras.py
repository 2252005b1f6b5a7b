"""An unedited Keras fit, with dropout, batch normalization, validation and callbacks.

Its arguments are the release and back end (legacy, tensorflow, jax or torch), the kind of data
(arrays, dataset, repeated, cached, filtered, sequence or generator), and any of these:
  spread      the ranks train together
  stacked     steps_per_execution is 3
  counted     steps_per_epoch is 5 of a pass's 8 batches
  whole       steps_per_epoch is that of a pass
  unbuilt     the model has no weights before its first step
  backup      it has a BackupAndRestore
  watching    a callback evaluates the model as each epoch begins
  stops       EarlyStopping ends the fit
  unseeded    it sets no seed
  dies-after  the first generation is killed after the fit
  longer      it trains for two more epochs
  once        sample 5 is NaN in the first generation, from the second epoch on
  always      the same in every generation
"""

import os
import signal
import sys
from pathlib import Path

USES = set(sys.argv[1:])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["KERAS_BACKEND"] = next(iter(USES & {"jax", "torch"}), "tensorflow")
os.environ["TF_USE_LEGACY_KERAS"] = str(int("legacy" in USES))

import contextlib  # noqa: E402

import faults  # noqa: E402
import numpy as np  # noqa: E402

BATCH, SAMPLES = 6, 48
scope = contextlib.nullcontext()
if "legacy" in USES:
    import tensorflow as tf
    import tf_keras as keras

    scope = tf.distribute.MultiWorkerMirroredStrategy().scope() if "spread" in USES else scope
else:
    import keras

    if {"spread", "jax"} <= USES:
        import jax

        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        jax.distributed.initialize(address, RANKS, RANK, cluster_detection_method="deactivate")
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        SAMPLES *= RANKS
    elif {"spread", "torch"} <= USES:
        import torch

        torch.distributed.init_process_group("gloo")
if "unseeded" not in USES:
    keras.utils.set_random_seed(1)

inputs = np.sin(np.outer(np.arange(SAMPLES) + RANK * ("torch" in USES), np.arange(4.0))).astype(
    "f4"
)
labels = inputs.sum(1, keepdims=True)


class Batches(keras.utils.Sequence):
    def __init__(self, count):
        super().__init__()
        self.count, self.order, self.epochs = count, np.arange(count), 0

    def __len__(self):
        return self.count // BATCH

    def __getitem__(self, index):
        chosen = self.order[index * BATCH : (index + 1) * BATCH]
        noise = np.random.normal(size=(BATCH, 4)).astype("f4") / 9
        is_bad = "always" in USES or ("once" in USES and faults.GENERATION == 1)
        if is_bad and self.epochs == 1 + ("legacy" not in USES) and 5 in chosen:
            noise[:] = np.nan
        return inputs[chosen] + noise, labels[chosen]

    def on_epoch_end(self):
        self.order, self.epochs = np.random.permutation(self.count), self.epochs + 1


def generate():
    own = np.random.default_rng(3) if USES & {"legacy", "tensorflow"} else np.random
    while True:
        for chosen in own.permutation(SAMPLES).reshape(-1, BATCH):
            yield inputs[chosen], labels[chosen]


def make_data():
    if "arrays" in USES:
        return {"x": inputs, "y": labels, "batch_size": BATCH, "validation_split": 0.1}
    if "sequence" in USES:
        return {"x": Batches(SAMPLES), "validation_data": (inputs[:12], labels[:12])}
    if "generator" in USES:
        return {
            "x": generate(),
            "steps_per_epoch": 7,
            "validation_data": (inputs[:12], labels[:12]),
        }
    import tensorflow as tf

    samples = tf.data.Dataset.from_tensor_slices((inputs, labels))
    dataset = samples.shuffle(SAMPLES).cache() if "cached" in USES else samples
    dataset = dataset.filter(lambda x, y: x[1] < 2) if "filtered" in USES else dataset
    dataset = dataset.shuffle(30).repeat() if "repeated" in USES else dataset.shuffle(30)
    found = {
        "x": dataset.batch(BATCH).prefetch(2),
        "validation_data": samples.take(12).batch(BATCH),
    }
    return {**found, "steps_per_epoch": np.int64(7)} if "repeated" in USES else found


class Striker(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls, self.draws = 0, []

    def on_train_batch_end(self, batch, logs=None):
        self.calls += 1
        faults.after_step(self.calls)

    def on_epoch_end(self, epoch, logs=None):
        # With TensorFlow's threads reading ahead, a second user of the generator would be a race.
        if not USES & {"legacy", "tensorflow"} or not USES & {"sequence", "generator"}:
            self.draws.append(np.random.random())


class Watcher(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        Path(f"seen-{epoch}").write_text(str(self.model.get_weights()[0].sum()))


with scope:
    layers = keras.layers
    stack = [layers.Dense(7), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1)]
    model = keras.Sequential([keras.Input([4])] * ("unbuilt" not in USES) + stack)
    stacked = {"steps_per_execution": 3} if "stacked" in USES else {}
    model.compile(keras.optimizers.Adam(0.02), "mse", metrics=["mae"], **stacked)
striker = Striker()
callbacks = [
    keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9),
    keras.callbacks.EarlyStopping(
        patience=3 if "stops" in USES else 99, min_delta=9, restore_best_weights="stops" in USES
    ),
    keras.callbacks.CSVLogger(f"log-{RANK}.csv"),
    striker,
    *[Watcher()] * ("watching" in USES),
    *([keras.callbacks.BackupAndRestore("backup")] if "backup" in USES else []),
]
options = make_data()
options.update(
    {"steps_per_epoch": 5 if "counted" in USES else 8} if USES & {"counted", "whole"} else {}
)
epochs = 9 if USES & {"stacked", "stops"} else 7 if "longer" in USES else 5
history = model.fit(**options, epochs=epochs, callbacks=callbacks, verbose=RANK == 0 and 2)
if "dies-after" in USES and faults.GENERATION == 1:
    os.kill(os.getpid(), signal.SIGKILL)

weights = model.get_weights()
# Each worker has moving averages of its own, and an export has the first worker's.
own = [getattr(each, "_primary", each).numpy() for each in model.weights] if "legacy" in USES else 0
np.savez(f"final-{RANK}.npz", *(own or weights))
faults.report_arrays(
    weights,
    has_nan=any(bool(np.isnan(each).any()) for each in weights),
    history={name: list(map(str, values)) for name, values in history.history.items()},
    draws=striker.draws,
    log=Path(f"log-{RANK}.csv").read_text(),
    seen=[path.read_text() for path in sorted(Path().glob("seen-*"))],
)
