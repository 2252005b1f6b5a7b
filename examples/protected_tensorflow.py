"""A TensorFlow loop that keeps its progress through any fault, by the lines that mention `run`.

rollcall run --workers 3 --nproc 1 -- python examples/protected_tensorflow.py
"""

import rollcall
import tensorflow as tf

BATCH = 96


def main() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    tf.random.set_seed(0)
    features = tf.random.normal((9600, 32))
    samples = tf.data.Dataset.from_tensor_slices((features, tf.reduce_sum(tf.sin(features), 1)))
    batches = samples.shuffle(1000).batch(BATCH, drop_remainder=True)
    dataset = strategy.experimental_distribute_dataset(batches)
    with strategy.scope():
        weights = tf.Variable(tf.zeros(32), aggregation=tf.VariableAggregation.SUM)

    def replica_step(inputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            guesses = tf.reduce_sum(tf.nn.dropout(inputs, 0.1) * weights, 1)
            loss = tf.reduce_sum(tf.square(guesses - targets)) / BATCH
        weights.assign_sub(0.003 * tape.gradient(loss, weights))
        return loss

    @tf.function
    def train_step(batch: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(replica_step, batch), axis=None)

    run = rollcall.protect(weights=weights)
    for epoch in run.epochs(10):
        for batch in run.batches(dataset):
            loss = train_step(batch)
        print(f"epoch {epoch}: loss {float(loss):.6f}")


if __name__ == "__main__":
    main()
