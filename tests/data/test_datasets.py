"""Splitting, order and pixel values, on small prepared datasets."""

import itertools
import json
import shutil
import socket
import sys

import numpy as np
import pytest
import tensorflow as tf

from unitprune import data
from unitprune.data.geometry import Geometry
from unitprune.data.scaling import SCALINGS


def indices(batches):
    """A stand-in CIFAR image is filled with its index."""
    return [round((float(x[16, 16, 0]) + 1) * 127.5) for xs, _ in batches for x in xs]


@pytest.fixture
def cifar(tfds_dir):
    sizes = {"val_size": 15, "eval_size": 12, "batch_size": 16}
    return lambda **options: data.get_datasets(
        data_dir=tfds_dir, **{**sizes, **options}
    )


def test_subsets_are_consecutive_from_an_offset_that_the_seed_sets(cifar):
    starts = set()
    for seed in range(5):
        _, test, val, subset_test, val2 = cifar(seed=seed, chunk_size=4)
        start = indices(val)[0]
        starts.add(start)
        assert indices(val) + indices(val2) == [(start + i) % 60 for i in range(27)]
        assert indices(test) == list(range(20)) and indices(subset_test) == list(
            range(12)
        )
    assert len(starts) > 2 and max(starts) > 60 - 27


def test_subsets_may_overlap_or_run_out(cifar):
    _, _, val, _, val2 = cifar(val_disjoint=False)
    assert indices(val2) == indices(val)[:12]

    _, _, val, subset_test, val2 = cifar(val_size=50, eval_size=99)
    assert sorted(indices(val) + indices(val2)) == list(range(60))
    assert len(indices(subset_test)) == 20

    assert len(indices(cifar(val_size=99)[4])) == 12


def test_an_epoch_has_every_example_once_in_a_new_order(cifar):
    train = cifar()[0]
    epochs = [list(train) for _ in range(2)]

    assert len(train) == 4 and [len(y) for _, y in epochs[0]] == [16, 16, 16, 12]
    assert sorted(indices(epochs[0])) == list(range(60))
    assert indices(epochs[0]) != indices(epochs[1])
    assert [i % 10 for i in indices(epochs[0])] == [
        y for _, ys in epochs[0] for y in ys
    ]
    assert indices(cifar(shuffle_size=1)[0]) == list(range(60))


@pytest.mark.parametrize("name", ["cifar10", "imagenet"])
def test_training_batches_depend_only_on_the_seed_and_the_step(tfds_dir, name):
    def batches(first_step, count, seed=8):
        datasets = data.get_datasets(name, batch_size=7, data_dir=tfds_dir, seed=seed)
        stream = datasets.training_batches(first_step).as_numpy_iterator()
        return list(itertools.islice(stream, count))

    unbroken = batches(0, 14)

    tf.random.set_seed(77)
    np.testing.assert_equal(batches(11, 3), unbroken[11:])
    assert not np.array_equal(batches(0, 1, seed=9)[0][0], unbroken[0][0])


def test_small_images_are_padded_cropped_and_flipped():
    image = np.arange(1, 1025, dtype="float32").reshape(32, 32, 1)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
    crops = {
        padded[top : top + 32, left : left + 32][:, ::flip].tobytes()
        for top, left, flip in itertools.product(range(9), range(9), (1, -1))
    }

    batch = Geometry().batch(
        tf.constant([image] * 2000), None, (32, 32), tf.constant([1, 2])
    )

    assert {x.tobytes() for x in batch.numpy()} == crops


def test_evaluation_takes_the_centre_after_resizing_the_short_side():
    ramp = np.broadcast_to(np.arange(256.0)[None, :, None], (128, 256, 3))

    (image,) = Geometry(256 / 224).batch(
        tf.constant([ramp]), lambda x: x, (224, 224), None
    )

    expected = (np.arange(144, 368) + 0.5) / 2 - 0.5
    np.testing.assert_allclose(image[100, :, 0], expected, atol=0.01)


def test_random_crops_cover_a_range_of_areas_and_fall_back_to_the_centre():
    def spans(height):
        ramp = np.broadcast_to(
            np.linspace(0, 255, 400)[None, :, None], (height, 400, 3)
        )
        batch = Geometry().batch(
            tf.constant([ramp] * 40), lambda x: x, (96, 96), tf.constant([1, 2])
        )
        return (batch[:, 0, -1, 0] - batch[:, 0, 0, 0]).numpy() / 255

    square = spans(400)
    assert 0.2 < np.abs(square).min() < 0.5 and np.abs(square).max() > 0.85
    assert square.min() < 0 < square.max()
    np.testing.assert_allclose(np.abs(spans(8)), 8 / 400, atol=0.003)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("symmetric", [1, -0.6, -1]),
        ("imagenet", [0.515 / 0.229, -0.256 / 0.224, -0.406 / 0.225]),
        ("vgg", [-103.939, 51 - 116.779, 255 - 123.68]),
    ],
)
def test_scalings(name, expected):
    assert SCALINGS[name](tf.constant([255.0, 51, 0])).numpy() == pytest.approx(
        expected
    )


def test_digits_need_no_download():
    datasets = data.get_datasets("digits")

    ((images, labels),) = datasets[3]
    assert images.shape == (360, 8, 8, 1) and set(labels.numpy()) == set(range(10))
    assert (images.numpy().min(), images.numpy().max()) == (-1, 1)
    assert datasets.parts["dataset_train"].count == 1437


def test_with_no_network_the_download_soon_gives_up(tmp_path, monkeypatch, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It never listens, so it refuses.
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(OSError, match="downloading it failed"):
            data.get_datasets("cifar10", data_dir=tmp_path)

    assert caplog.text.count("Retrying") == 4


def test_a_manual_download_says_how_to_get_it(tmp_path):
    with pytest.raises(FileNotFoundError, match="ILSVRC2012_img_train") as error:
        data.get_datasets("imagenet", data_dir=tmp_path)

    assert str(tmp_path / "downloads" / "manual") in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"scaling": "vgg"}, "grey"),
        ({"scaling": "Unit"}, "Did you mean 'unit'"),
        ({"image_size": 32}, "size 8 only"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        data.get_datasets("digits", **options)


@pytest.mark.parametrize(("there", "missing"), [("train", "val"), ("val", "train")])
def test_imagenet_needs_both_archives(tmp_path, there, missing):
    manual = tmp_path / "downloads" / "manual"
    manual.mkdir(parents=True)
    (manual / f"ILSVRC2012_img_{there}.tar").touch()

    with pytest.raises(FileNotFoundError, match=f"lacks ILSVRC2012_img_{missing}.tar"):
        data.get_datasets("imagenet", data_dir=tmp_path)

    assert [path.name for path in tmp_path.iterdir()] == ["downloads"]


def test_imagenet_that_was_prepared_from_one_archive(tfds_dir, tmp_path):
    shutil.copytree(tfds_dir / "imagenet2012", tmp_path / "imagenet2012")
    (path,) = tmp_path.rglob("dataset_info.json")
    info = json.loads(path.read_text())
    info["splits"] = [each for each in info["splits"] if each["name"] != "train"]
    path.write_text(json.dumps(info))

    with pytest.raises(ValueError, match=r"without the split 'train'.*Move that"):
        data.get_datasets("imagenet", data_dir=tmp_path)


def test_cub200_asks_for_opencv_before_it_downloads(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.setattr(
        "tensorflow_datasets.core.DatasetBuilder.download_and_prepare",
        lambda *_, **__: pytest.fail("The download began."),
    )

    with pytest.raises(ValueError, match=r"pip install '\.\[cub200\]'"):
        data.get_datasets("cub200", data_dir=tmp_path)
