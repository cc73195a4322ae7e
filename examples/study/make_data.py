"""Writes fashion.npz from Debian's package `dataset-fashion-mnist`."""

import gzip
import pathlib

import numpy as np

FOLDER = pathlib.Path("/usr/share/datasets/fashion-mnist")


def read(name: str, header_bytes: int) -> np.ndarray:
    content = gzip.decompress((FOLDER / name).read_bytes())
    return np.frombuffer(content, np.uint8, offset=header_bytes)


np.savez(
    "fashion.npz",
    x_train=read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28),
    y_train=read("train-labels-idx1-ubyte.gz", 8),
    x_test=read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28),
    y_test=read("t10k-labels-idx1-ubyte.gz", 8),
)
