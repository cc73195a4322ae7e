"""`unitprune train` against an eager loop and `Model.fit`: `small_conv`, batch 64.

python -m benchmarks.training_speed TFDS_FOLDER

Each side is a whole process that starts, reads the data, trains for three epochs,
evaluates and saves. They run in turns, and the medians are compared.
"""

import argparse
import collections
import statistics
import tempfile
from typing import Any

from benchmarks import processes
from unitprune.reports import tables

BATCH, EPOCHS = 64, 3


def usual_pipeline(data_dir: str, split: str) -> Any:
    """What the TensorFlow guides recommend: cache, shuffle, augment, prefetch."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    def augment(image: Any, label: Any) -> Any:
        padded = tf.pad(image, [(4, 4), (4, 4), (0, 0)])
        cropped = tf.image.random_crop(padded, (32, 32, 3))
        return tf.image.random_flip_left_right(cropped), label

    data = tfds.load("cifar10", split=split, data_dir=data_dir)
    data = data.map(lambda example: (example["image"], example["label"])).cache()
    if split == "train":
        data = data.shuffle(10_000).map(augment, tf.data.AUTOTUNE)
    batches = data.batch(BATCH).map(lambda x, y: (tf.cast(x, "float32") / 127.5 - 1, y))
    return batches.prefetch(tf.data.AUTOTUNE)


def baseline(kind: str, data_dir: str) -> None:
    """Trains, evaluates and saves, as `unitprune train` does."""
    import keras
    import tensorflow as tf

    from unitprune.models import model_load

    model, train = model_load.get_model("small_conv"), usual_pipeline(data_dir, "train")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.02, 0.9), loss)
    if kind == "fit":
        model.fit(train, epochs=EPOCHS, verbose=0)
    else:
        for x, y in train.repeat(EPOCHS):
            with tf.GradientTape() as tape:
                value = loss(y, model(x, training=True))
            weights = model.trainable_weights
            model.optimizer.apply(tape.gradient(value, weights), weights)
    model.evaluate(usual_pipeline(data_dir, "test"), verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")


def seconds(kind: str, data_dir: str) -> float:
    """The time of one side's whole process."""
    if kind != "unitprune":
        flags = [f"--baseline={kind}"]
        return processes.measure(["-m", __spec__.name, data_dir, *flags]).seconds
    bindings = {"get_datasets.data_dir": data_dir, "train_model.epochs": EPOCHS}
    with tempfile.TemporaryDirectory() as outdir:
        command = processes.unitprune("train", outdir, "train_small_conv", bindings)
        return processes.measure(command).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--baseline", choices=("eager", "fit"), help="Run only this.")
    args = parser.parse_args()
    if args.baseline:
        return baseline(args.baseline, args.data_dir)
    times = collections.defaultdict(list)
    for kind in ("unitprune", "fit", "eager") * args.repeats:
        times[kind].append(seconds(kind, args.data_dir))
    ours = statistics.median(times["unitprune"])
    rows = [
        [
            kind,
            ", ".join(f"{x:.1f}" for x in each),
            f"{statistics.median(each) / ours:.2f}",
        ]
        for kind, each in times.items()
    ]
    print(tables.table(["", "Seconds", "Median / ours"], rows))


if __name__ == "__main__":
    main()
