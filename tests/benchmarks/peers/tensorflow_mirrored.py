"""The reference job under MultiWorkerMirroredStrategy."""

import json
import os
import sys

import fashion
import tensorflow as tf

tf.config.threading.set_intra_op_parallelism_threads(1)
rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
strategy = tf.distribute.MultiWorkerMirroredStrategy()
data = fashion.load()
with strategy.scope():
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(10),
        ]
    )
    optimizer = tf.keras.optimizers.SGD(0.01, momentum=0.9)


def replica_step(images, labels):
    with tf.GradientTape() as tape:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images[..., None]))
        loss = tf.reduce_sum(losses) / (2 * fashion.BATCH)
    weights = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    return loss


@tf.function
def train_step(images, labels):
    return strategy.run(replica_step, (images, labels))


for step in range(int(sys.argv[1])):
    train_step(*fashion.batch(data, step, rank, 2)).numpy()
    fashion.trace(rank, step + 1)
