"""The peak memory of `prune()` beside `predict`'s, where outputs or scores are large.

python -m benchmarks.large_outputs
"""

import sys

import numpy as np

from benchmarks import processes

CLASSES, LENGTH = 50_000, 1000


def run(case: str, job: str) -> None:
    """Does one job, "predict" or "prune", for the case "classes" or "attention"."""
    import keras

    import unitprune

    rng = np.random.default_rng(0)
    if case == "classes":
        x, y = rng.standard_normal((500, 32), "f"), rng.integers(CLASSES, size=500)
        inputs = keras.Input((32,))
        hidden = keras.layers.Dense(64, "relu")(inputs)
    else:
        x, y = rng.standard_normal((200, LENGTH, 16), "f"), rng.integers(2, size=200)
        inputs = keras.Input((LENGTH, 16))
        mixed = keras.layers.MultiHeadAttention(4, 8)(inputs, inputs)
        hidden = keras.layers.GlobalAveragePooling1D()(mixed)
    classes = CLASSES if case == "classes" else 2
    model = keras.Model(inputs, keras.layers.Dense(classes, "softmax")(hidden))
    if job == "predict":
        model.predict(x, verbose=0)
    else:
        unitprune.prune(model, x, keep_macs=0.6, validation_data=(x, y))


def main() -> None:
    for case in ("classes", "attention"):
        predict, prune = (
            processes.measure(["-m", "benchmarks.large_outputs", case, job]).peak_gb
            for job in ("predict", "prune")
        )
        print(f"{case}: predict {predict:.2f} GB, prune {prune:.2f} GB")


if __name__ == "__main__":
    run(*sys.argv[1:]) if sys.argv[1:] else main()
