import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from tests import stand_ins
from unitprune import data
from unitprune.data import split

RNG = np.random.default_rng(0)
X = RNG.integers(0, 256, (40, 8, 12), np.uint8)
Y = RNG.permutation(40) % 3
ARRAYS = {"x_train": X[:30], "y_train": Y[:30], "x_test": X[30:], "y_test": Y[30:]}


def saved(folder, **changes):
    arrays = {k: x for k, x in {**ARRAYS, **changes}.items() if x is not None}
    np.savez(folder / "own.npz", **arrays)
    return folder / "own.npz"


def splits(images=X, labels=Y):
    make = tf.data.Dataset.from_tensor_slices
    return make((images[:30], labels[:30])), make((images[30:], labels[30:]))


def assert_is_the_data(datasets, expected=X[30:, ..., None] / 127.5 - 1):
    images, labels = next(iter(datasets[1]))
    np.testing.assert_allclose(images, expected, atol=1e-4)
    np.testing.assert_array_equal(labels, Y[30:])
    assert datasets.info.class_names == ("0", "1", "2")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"y_train": np.eye(3)[Y[:30]], "y_test": np.eye(3)[Y[30:]]},
        {"y_train": Y[:30, None].astype("f"), "x_train": X[:30, ..., None]},
        {"x_test": None, "y_test": None, "X_VAL": X[30:], "val_labels": Y[30:]},
    ],
)
def test_an_npz_of_grey_images(tmp_path, changes):
    datasets = data.get_datasets(saved(tmp_path, **changes))

    assert_is_the_data(datasets)
    assert (datasets.info.name, datasets.info.data_dir) == ("own.npz", str(tmp_path))


def test_floats_are_taken_as_scaled_already(tmp_path):
    x = np.float32(X / 50 - 2)
    path = saved(tmp_path, x_train=x[:30], x_test=x[30:])

    assert_is_the_data(data.get_datasets(path), x[30:, ..., None])
    resized, _ = next(iter(data.get_datasets(path, image_size=16, channels=3)[1]))
    assert resized.shape == (10, 16, 16, 3) and np.min(resized) < -1.5


def test_sorted_classes_are_mixed(tmp_path):
    path = saved(tmp_path, y_train=np.sort(Y[:30]), y_test=np.sort(Y[30:]))

    _, labels = next(iter(data.get_datasets(path, val_size=6, seed=3)[2]))

    assert len(set(labels.numpy())) > 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x_test": None, "y_test": None}, "lacks x_test and y_test"),
        ({"y_train": Y[:29]}, "30 images .* labels have shape"),
        ({"x_test": X[30:, :6]}, "Prepare both alike"),
        ({"x_test": X[30:] / 255}, "Prepare both alike"),
        ({"x_train": X[:30, 0]}, "must be numbers of shape"),
        ({"x_train": X[:30] * np.nan}, "NaN"),
        ({"y_train": Y[:30] - 1}, "class numbers from 0"),
        ({"y_train": Y[:30] / 2}, "class numbers from 0"),
        ({"y_train": Y[:30].astype(str)}, "class numbers from 0"),
        ({"y_test": Y[30:] + 3}, "test labels to 5"),
        ({"x_train": np.array([None])}, "Pickled objects are never loaded"),
    ],
)
def test_a_bad_npz(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        data.get_datasets(saved(tmp_path, **changes))


@pytest.mark.parametrize(
    "function",
    [
        splits,
        lambda: [each.batch(7) for each in splits()],
        lambda: dict(zip(["train", "validation"], splits(), strict=True)),
        lambda: [x.map(lambda a, b: {"image": a, "label": b}) for x in splits()],
    ],
)
@pytest.mark.parametrize("memory", [0, 2**30])
def test_a_function_that_gives_splits(function, memory, monkeypatch):
    monkeypatch.setattr(split, "MOST_BYTES_IN_MEMORY", memory)

    assert_is_the_data(data.get_datasets(function))


def test_a_function_with_images_of_many_sizes():
    def photos():
        return [x.map(lambda a, b: (a[: 5 + b, :, None], b)) for x in splits()]

    images, _ = next(iter(data.get_datasets(photos, image_size=10)[0]))

    assert images.shape == (30, 10, 10, 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: splits()[0], "to return .train, test."),
        (lambda: [x.shuffle(30) for x in splits()], "differs from one pass"),
        (lambda: [x.repeat() for x in splits()], "has no end"),
        (lambda: [x.map(lambda a, b: a) for x in splits()], "One holds"),
    ],
)
def test_a_bad_function(function, message):
    with pytest.raises(ValueError, match=message):
        data.get_datasets(function)


@pytest.mark.parametrize("has_test_labels", [True, False])
def test_any_prepared_tfds_name(tmp_path, has_test_labels):
    def examples(rows, known=True):
        pairs = enumerate(zip(X[rows, ..., None], Y[rows], strict=True))
        return [(i, {"image": x, "label": y if known else -1}) for i, (x, y) in pairs]

    features = {
        "image": tfds.features.Image(shape=(8, 12, 1)),
        "label": tfds.features.ClassLabel(num_classes=3),
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        "my_greys",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {
            "train": examples(slice(30)),
            "test": examples(slice(30, 40), has_test_labels),
        },
        data_dir=tmp_path,
        disable_shuffling=True,
    )

    datasets = data.get_datasets("my_greys", data_dir=tmp_path)

    if has_test_labels:
        return assert_is_the_data(datasets)
    assert datasets.parts["dataset_train"].count == 27
    np.testing.assert_array_equal(next(iter(datasets[1]))[1], Y[27:30])


@pytest.mark.parametrize(
    ("augmentation", "has_plain", "has_mirrored", "has_others"),
    [
        (None, True, False, False),
        ("flip", True, True, False),
        ("shift", True, False, True),
        (["shift", "flip"], True, True, True),
        ("crop", None, False, True),
    ],
)
def test_augmentations(tmp_path, augmentation, has_plain, has_mirrored, has_others):
    copies = np.broadcast_to(X[0], (200, 8, 12))
    path = saved(tmp_path, x_train=copies, y_train=np.arange(200) % 3)
    options = {"batch_size": 200, "scaling": "raw", "augmentation": augmentation}

    images = next(iter(data.get_datasets(path, **options)[0]))[0].numpy()[..., 0]

    plain, mirrored = ((images == x).all(axis=(1, 2)) for x in (X[0], X[0, :, ::-1]))
    assert has_plain in (None, plain.any())
    assert (mirrored.any(), (~plain & ~mirrored).any()) == (has_mirrored, has_others)


def test_a_folder_as_grey_images(tmp_path):
    options = {"data_dir": stand_ins.write_photos(tmp_path), "image_size": 8}

    grey, colour = (
        next(iter(data.get_datasets("folder", channels=n, **options)[1]))[0]
        for n in (1, 3)
    )

    np.testing.assert_allclose(grey, tf.image.rgb_to_grayscale(colour), atol=1e-3)
