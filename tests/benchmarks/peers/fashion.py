"""The reference job's data and trace, for the peers' versions of it."""

import gzip
import json
import os
import time

import numpy as np

FOLDER = "/usr/share/datasets/fashion-mnist"
BATCH = 64


def load():
    def read(name, header):
        with gzip.open(f"{FOLDER}/train-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def batch(data, step, rank, world_size):
    first = (step * world_size + rank) * BATCH % (len(data[1]) - BATCH)
    images, labels = (part[first : first + BATCH] for part in data)
    return images.astype(np.float32) / 255, labels.astype(np.int64)


def trace(rank, step, **more):
    with open("trace", "a") as file:
        line = {"time": time.time(), "rank": rank, "step": step, "pid": os.getpid(), **more}
        file.write(json.dumps(line) + "\n")
