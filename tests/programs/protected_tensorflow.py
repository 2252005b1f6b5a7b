"""A TensorFlow script with a loop of its own, whose variables are made in its first step.

Its arguments are any of these:
  alone       no strategy, an iterator that the step reads itself, and a lookup table
  eager       with that, no tf.function
  resumes     it loads the newest of its own checkpoints, which it writes every five steps
  unseeded    it sets no seed
  saves       it ends by writing a SavedModel
  shuffles    the step has a stateful operation that Rollcall cannot keep
  iterates    the step is given a distributed iterator
"""

import os
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import faults
import numpy as np
import rollcall
import tensorflow as tf

USES = set(sys.argv[1:])
RANKS = int(os.environ["WORLD_SIZE"])

if "unseeded" not in USES:
    tf.random.set_seed(1)
is_alone = "alone" in USES
strategy = tf.distribute.get_strategy() if is_alone else tf.distribute.MultiWorkerMirroredStrategy()
compiled = (lambda function: function) if "eager" in USES else tf.function


class Dense(tf.Module):
    def __init__(self, width):
        super().__init__()
        self.width, self.is_built, self.parts = width, False, []

    def __call__(self, inputs):
        if not self.is_built:
            self.is_built = True
            shape = [inputs.shape[1], self.width]
            self.parts.append(
                tf.Variable(lambda: tf.random.stateless_normal(shape, [1, self.width]))
            )
            self.bias = tf.Variable(lambda: tf.zeros([self.width]))
        return inputs @ self.parts[0] * 0.3 + self.bias


class Model(tf.Module):
    def __init__(self):
        super().__init__()
        self.layers = {"first": Dense(6), "last": Dense(1)}
        self.noise = tf.random.Generator.from_seed(2)

    def __call__(self, inputs):
        inputs += self.noise.normal(tf.shape(inputs)) / 9 + tf.random.normal([4], seed=3) / 9
        inputs += tf.cast(tf.random.uniform([], 0, 3, tf.int32), tf.float32) / 9
        inputs += tf.random.truncated_normal(tf.shape(inputs)) / 9
        inputs = tf.random.shuffle(inputs) if "shuffles" in USES else inputs
        return self.layers["last"](tf.nn.dropout(self.layers["first"](inputs), 0.2))


with strategy.scope():
    model, optimizer = Model(), tf.keras.optimizers.Adam(0.01)
samples = np.sin(np.outer(np.arange(32.0 * RANKS), np.arange(4.0))).astype("f4")
dataset = tf.data.Dataset.from_tensor_slices(samples).shuffle(40).batch(4 * RANKS)
counts = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
manager = tf.train.CheckpointManager(checkpoint, f"own-{faults.RANK}", 1)
if "resumes" in USES:
    checkpoint.restore(manager.latest_checkpoint)


def replica_step(inputs):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(inputs) - tf.reduce_sum(inputs, 1, True))) / RANKS
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
    return loss


@compiled
def train_on(batch):
    return strategy.reduce("SUM", strategy.run(replica_step, (batch,)), axis=None)


@compiled
def train_from(iterator):
    key = optimizer.iterations % 3
    counts.insert(key, counts.lookup(key) + 1)
    return train_on(next(iterator))


run, total, means = rollcall.protect(model=model, optimizer=optimizer), 0.0, []
if is_alone or "iterates" in USES:
    iterator = iter(strategy.experimental_distribute_dataset(dataset.repeat()))
    for step in run.steps(24):
        total += train_from(iterator) + tf.random.uniform([]) + tf.random.uniform([], seed=4)
        if "resumes" in USES and step % 5 == 4:
            manager.save()
        faults.after_step(step + 1)
else:
    distributed = strategy.experimental_distribute_dataset(dataset)
    for epoch in run.epochs(3):
        mean = tf.keras.metrics.Mean()
        for index, batch in enumerate(run.batches(distributed)):
            loss = train_on(batch)
            total += loss
            mean.update_state(loss)
            faults.after_step(8 * epoch + index + 1)
        means.append(float(mean.result()))

if "saves" in USES:
    model.predict = tf.function(model.__call__)
    model.predict(samples)
    tf.saved_model.save(model, "saved-model")
    loaded = tf.saved_model.load("saved-model")
    assert loaded.predict(samples).shape == (len(samples), 1)
np.savez(
    f"final-{faults.RANK}.npz", **{"layers.first.parts.0": model.layers["first"].parts[0].numpy()}
)
variables = [*model.trainable_variables, *optimizer.variables, counts.lookup(np.arange(3))]
faults.report_arrays([each.numpy() for each in variables], total=float(total), means=means)
