"""The reference job as a tf_keras fit under MultiWorkerMirroredStrategy."""

import json
import os
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import fashion
import pausing
import tensorflow as tf

tf.config.threading.set_intra_op_parallelism_threads(1)
rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
strategy = tf.distribute.MultiWorkerMirroredStrategy()
dataset = tf.data.Dataset.from_tensor_slices(fashion.load()).shuffle(10_000, seed=0)
dataset = dataset.batch(2 * fashion.BATCH, drop_remainder=True)
dataset = dataset.map(lambda images, labels: (tf.cast(images, "float32") / 255, labels))
with strategy.scope():
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Reshape((28, 28, 1), input_shape=(28, 28)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(10),
        ]
    )
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.SGD(0.01, momentum=0.9), loss)


class Tracer(tf.keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        step = int(self.model.optimizer.iterations.numpy())
        fashion.trace(rank, step)
        if "--pausing" in sys.argv:
            pausing.before_step(step)


callbacks = [Tracer(), *[tf.keras.callbacks.BackupAndRestore("backup")] * ("--save" in sys.argv)]
model.fit(dataset, epochs=-(-int(sys.argv[1]) // len(dataset)), callbacks=callbacks, verbose=0)
