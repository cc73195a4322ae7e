"""Small data and runs for the tests."""

import collections
import os
import subprocess
import sys

import gin
import numpy as np
import tensorflow as tf
from PIL import Image
from tensorboard.backend.event_processing import event_file_loader

DATA = {"val_size": 100, "eval_size": 80, "batch_size": 128}
STEPS = 12  # In an epoch of digits, at that batch size.


def train_digits(folder, model="digits_conv", data=None, **settings):
    from unitprune.experiments import train

    return train.train_model(
        "digits",
        outdir=folder,
        data_options={**DATA, **(data or {})},
        model_options={"model_arch_name": model},
        **settings,
    )


def use_batch_norm(dropout=False):
    """For the models that are built from now on."""
    from unitprune.models import arch

    name = f"{arch.__name__}.generic_convnet"
    gin.parse_config(
        [f"{name}.use_batchnorm = True", f"{name}.use_dropout = {dropout}"]
    )


def write_tfds(folder, cifar_sizes=(60, 20), photo_sizes=(10, 6)):
    """Each CIFAR image is filled with its index, so that tests can tell them apart."""
    import tensorflow_datasets as tfds

    rng = np.random.default_rng(0)

    def store(name, version, shape, classes, splits):
        features = {
            "image": tfds.features.Image(shape=shape),
            "label": tfds.features.ClassLabel(num_classes=classes),
        }
        tfds.dataset_builders.store_as_tfds_dataset(
            name=name,
            version=version,
            features=tfds.features.FeaturesDict(features),
            split_datasets={
                split: [
                    (i, {"image": x, "label": i % classes}) for i, x in enumerate(xs)
                ]
                for split, xs in splits.items()
            },
            data_dir=folder,
            disable_shuffling=True,
        )

    def photos(count):
        sides = rng.integers(40, 90, (count, 2))
        return [rng.integers(0, 256, (*side, 3), np.uint8) for side in sides]

    train, test = (
        [np.full((32, 32, 3), i % 256, np.uint8) for i in range(size)]
        for size in cifar_sizes
    )
    store("cifar10", "3.0.2", (32, 32, 3), 10, {"train": train, "test": test})
    train, test = map(photos, photo_sizes)
    anysize = (None, None, 3)
    store("imagenet2012", "5.1.0", anysize, 1000, {"train": train, "validation": test})
    store("caltech_birds2011", "0.2.0", anysize, 200, {"train": train, "test": test})
    return folder


def write_photos(folder, classes=("cat", "dog"), count=4, test="test"):
    rng = np.random.default_rng(0)
    for split in ("train", test):
        for name in classes:
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(0, 256, (*rng.integers(9, 30, 2), 3), np.uint8)
                Image.fromarray(pixels).save(folder / split / name / f"{index}.png")
    return folder


def summaries(folder):
    """`{tag: {step: value}}` of a run folder."""
    found = collections.defaultdict(dict)
    for path in sorted((folder / "tb").iterdir()):
        for event in event_file_loader.EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag][event.step] = tf.make_ndarray(value.tensor)
    return dict(found)


def checkpoint_values(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    names = reader.get_variable_to_shape_map()
    return {n: reader.get_tensor(n) for n in names if "VARIABLE_VALUE" in n}


def assert_same_checkpoint(first, second):
    first, second = checkpoint_values(first), checkpoint_values(second)
    assert first.keys() == second.keys()
    for name in first.keys() - {
        n for n in first if n.startswith(("identity", "save_"))
    }:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def contents(folder):
    """Every file's bytes, to show that a refusal changed nothing."""
    return {
        p: p.read_bytes()
        for p in folder.rglob("*")
        if p.is_file() and p.name != ".lock"
    }


def command(name, outdir, *bindings, config=None):
    flags = [f"--gin_binding={binding}" for binding in bindings]
    flags += [f"--gin_config={config}"] if config else []
    return [sys.executable, "-m", "unitprune", name, f"--outdir={outdir}", *flags]


def execute(arguments, **options):
    """Runs a process as a user would, who has not quietened TensorFlow."""
    env = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    return subprocess.run(
        list(map(str, arguments)), capture_output=True, text=True, env=env, **options
    )
