"""An unedited Keras fit on several workers. It needs the tf_keras package.

rollcall run --workers 3 --nproc 1 --protect -- python examples/keras_fit.py
"""

import os

# Keras 3's fit does not work under MultiWorkerMirroredStrategy.
os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf


def main() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    tf.keras.utils.set_random_seed(0)
    features = np.random.normal(size=(9600, 32)).astype("float32")
    samples = tf.data.Dataset.from_tensor_slices((features, np.sin(features).sum(1)))
    layers = tf.keras.layers
    with strategy.scope():
        model = tf.keras.Sequential(
            [layers.Dense(256, "relu"), layers.Dropout(0.1), layers.Dense(1)]
        )
        model.compile(tf.keras.optimizers.Adam(0.003), "mse")
    history = model.fit(samples.shuffle(1000).batch(96), epochs=10, verbose=0)
    for epoch, loss in enumerate(history.history["loss"]):
        print(f"epoch {epoch}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
