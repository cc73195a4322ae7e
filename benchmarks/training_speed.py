"""`unitprune train` against `Model.fit`, an eager loop and PyTorch, at batch 64.

python -m benchmarks.training_speed TFDS_FOLDER [--model resnet_20 --epochs 1]

Each side is a whole process that starts, reads the data, trains, evaluates and
saves. They run in turns, and the medians are compared. `fit_plain` is `fit` with
oneDNN off, as TensorFlow leaves it on most processors without AVX-512.
"""

import argparse
import collections
import statistics
import tempfile
from typing import Any

from benchmarks import processes
from unitprune.reports import tables

BATCH = 64
SIDES = ("unitprune", "fit", "fit_plain", "eager", "torch")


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


def baseline(kind: str, data_dir: str, name: str, epochs: int) -> None:
    """Trains, evaluates and saves, as `unitprune train` does."""
    import keras
    import tensorflow as tf

    from unitprune.models import model_load

    model, train = model_load.get_model(name), usual_pipeline(data_dir, "train")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.02, 0.9), loss)
    if kind != "eager":
        model.fit(train, epochs=epochs, verbose=0)
    else:
        for x, y in train.repeat(epochs):
            with tf.GradientTape() as tape:
                value = loss(y, model(x, training=True))
            weights = model.trainable_weights
            model.optimizer.apply(tape.gradient(value, weights), weights)
    model.evaluate(usual_pipeline(data_dir, "test"), verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")


def torch_baseline(epochs: int) -> None:
    """`resnet_20` in PyTorch's eager loop, on images that are already in memory."""
    import numpy as np
    import torch
    from torch import nn

    def unit(inputs: int, width: int, size: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(inputs, width, size, stride, size // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(width))

    class Block(nn.Module):
        def __init__(self, inputs: int, width: int) -> None:
            super().__init__()
            stride = width // inputs
            self.body = nn.Sequential(
                unit(inputs, width, 3, stride), nn.ReLU(), unit(width, width, 3, 1)
            )
            self.shortcut = unit(inputs, width, 1, 2) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            return torch.relu(self.body(x) + self.shortcut(x))

    widths = [16, *np.repeat([16, 32, 64], 3).tolist()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    model = nn.Sequential(
        unit(3, 16, 3, 1), nn.ReLU(), *map(Block, widths, widths[1:]), *head
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9)
    # The values do not change the time, and it pays for no reading or augmenting.
    x, y = torch.randn(BATCH, 3, 32, 32), torch.arange(BATCH) % 10
    for _ in range(epochs * 50_000 // BATCH):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    with torch.no_grad():
        for _ in range(10_000 // BATCH):
            model.eval()(x)


def seconds(kind: str, args: argparse.Namespace) -> float:
    """The time of one side's whole process."""
    if kind != "unitprune":
        flags = [
            f"--baseline={kind}",
            f"--model={args.model}",
            f"--epochs={args.epochs}",
        ]
        onednn = "0" if kind == "fit_plain" else None
        return processes.measure(
            ["-m", __spec__.name, args.data_dir, *flags], onednn
        ).seconds
    bindings = {
        "get_datasets.data_dir": args.data_dir,
        "train_model.epochs": args.epochs,
        "get_model.model_arch_name": args.model,
    }
    with tempfile.TemporaryDirectory() as outdir:
        command = processes.unitprune("train", outdir, "train_small_conv", bindings)
        return processes.measure(command).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--model", default="small_conv")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--sides", nargs="+", choices=SIDES[1:], default=["fit", "eager"]
    )
    parser.add_argument("--baseline", choices=SIDES[1:], help="Run only this.")
    args = parser.parse_args()
    if args.baseline == "torch":
        return torch_baseline(args.epochs)
    if args.baseline:
        return baseline(args.baseline, args.data_dir, args.model, args.epochs)
    times = collections.defaultdict(list)
    for kind in ["unitprune", *args.sides] * args.repeats:
        times[kind].append(seconds(kind, args))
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
