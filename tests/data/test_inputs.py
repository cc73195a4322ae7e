import keras
import numpy as np
import pytest
from PIL import Image

from tests import stand_ins, zoo
from unitprune.data import get_datasets
from unitprune.data.inputs import Reader
from unitprune.inputs.examples import Examples

X, Y = np.arange(20.0).reshape(4, 5), np.arange(4)


def read(reader, data):
    (chunk,) = Examples(reader.model, data).chunks(5000)
    return chunk.inputs[0], chunk.labels


@pytest.mark.parametrize(
    ("arrays", "labels"),
    [({"anything": X}, None), ({"X": X, "Y": Y}, Y), ({"labels": Y, "images": X}, Y)],
)
def test_arrays(tmp_path, arrays, labels):
    np.savez(tmp_path / "a.npz", **arrays)
    np.save(tmp_path / "a.npy", X)
    reader = Reader(zoo.mlp())

    np.testing.assert_equal(
        read(reader, reader.examples(tmp_path / "a.npz")), (X, labels)
    )
    np.testing.assert_equal(
        read(reader, reader.examples(tmp_path / "a.npy")), (X, None)
    )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            lambda path: np.savez(path, x=np.array([{}])),
            "Pickled objects are never loaded",
        ),
        (lambda path: path.write_text("1,2,3"), "not a whole"),
        (lambda path: np.savez(path, a=X, b=X), "Cannot tell the inputs"),
        (lambda path: None, "not a file, a folder or a dataset"),
    ],
)
def test_bad_files(tmp_path, write, message):
    write(tmp_path / "a.npz")

    with pytest.raises((OSError, ValueError), match=message):
        Reader(zoo.mlp()).examples(tmp_path / "a.npz")


def test_photos_are_sampled_over_all_classes_and_fitted_to_the_model(tmp_path):
    for name, grey in (("a", 0), ("b", 255)):
        (tmp_path / name).mkdir()
        for index in range(20):
            Image.new("RGB", (30, 10 + index), (grey,) * 3).save(
                tmp_path / name / f"{index}.PNG"
            )
    model = zoo.chain((6, 4, 1), zoo.conv(2))
    reader = Reader(model, "symmetric", count=10)

    x, _ = read(reader, reader.examples(tmp_path))
    everything, labels = read(reader, reader.validation(tmp_path))

    assert x.shape == (10, 6, 4, 1) and set(np.unique(x.round(3))) == {-1, 1}
    assert len(read(reader, reader.examples(tmp_path / "a"))[0]) == 10
    np.testing.assert_allclose(everything[:, 0, 0, 0], 2 * labels - 1, atol=1e-3)
    with pytest.raises(ValueError, match="needs --scaling"):
        Reader(model).examples(tmp_path)
    with pytest.raises(ValueError, match="Give --image_size"):
        Reader(zoo.chain((None, None, 3), zoo.conv(2)), "raw").examples(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels val_images val_labels",
        "x y Xtest Ytest",
    ],
)
def test_validation_takes_the_test_split(tmp_path, names):
    arrays = dict(zip(names.split(), (X, Y, -X, -Y), strict=True))
    np.savez(tmp_path / "a.npz", **arrays, notes=np.array([{}]))
    reader = Reader(zoo.mlp())

    np.testing.assert_equal(reader.examples(tmp_path / "a.npz"), ([X], Y))
    np.testing.assert_equal(reader.validation(tmp_path / "a.npz"), ([-X], -Y))


def test_splits_are_never_mixed_or_guessed(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X, y_train=Y, x_test=-X, sample_weight=Y)
    np.savez(tmp_path / "b.npz", X, Y, -X, -Y)
    reader = Reader(zoo.mlp())

    np.testing.assert_equal(reader.validation(tmp_path / "a.npz"), ([-X], None))
    with pytest.raises(ValueError, match="have no names"):
        reader.validation(tmp_path / "b.npz")


def test_weights_and_the_labels_of_several_outputs(tmp_path):
    x = keras.Input((5,))
    digit, big = (keras.layers.Dense(2, name=name)(x) for name in ("digit", "big"))
    np.savez(path := tmp_path / "a.npz", x=X, big=-Y, y_digit=Y, sample_weight=Y / 2)

    for outputs, labels in (
        ([digit, big], [Y, -Y]),
        ({"digit": digit, "big": big}, {"digit": Y, "big": -Y}),
        ({"big": big, "other": digit}, {"big": -Y}),
    ):
        found = Reader(keras.Model(x, outputs)).validation(path)
        np.testing.assert_equal(found, ([X], labels, Y / 2))


def classifier(classes, shape=(8, 8, 3)):
    return zoo.chain(shape, keras.layers.Flatten(), keras.layers.Dense(classes))


@pytest.mark.parametrize(("channels", "mode"), [(3, "rgb"), (1, "grayscale")])
def test_photos_come_as_from_the_loader_of_keras(tmp_path, channels, mode):
    photos = stand_ins.write_photos(tmp_path) / "test"
    ((x, y),) = keras.utils.image_dataset_from_directory(
        photos, color_mode=mode, image_size=(6, 9), shuffle=False, verbose=False
    )
    reader = Reader(classifier(1, (6, 9, channels)), "raw")

    images, labels = read(reader, reader.validation(photos))

    np.testing.assert_allclose(images, x, atol=1e-3 if channels == 3 else 1.5)
    np.testing.assert_array_equal(labels, y)


def test_the_flag_crops(tmp_path):
    image = Image.new("RGB", (24, 8))
    image.paste("white", (8, 0, 16, 8))
    image.save(tmp_path / "a.png")
    reader = Reader(classifier(2), "unit", resize="crop")

    np.testing.assert_allclose(read(reader, reader.examples(tmp_path))[0], 1)


def test_a_runs_photos_come_as_in_the_run(tmp_path):
    stand_ins.write_photos(tmp_path)
    seen = {}
    for resize in ("crop", "stretch"):
        datasets = get_datasets(
            "folder", data_dir=tmp_path, image_size=8, resize=resize
        )
        reader = Reader(classifier(2), "symmetric", trained=datasets.info)
        ((x, _),) = datasets[3]

        images, _ = read(reader, reader.validation(tmp_path / "test"))

        np.testing.assert_allclose(np.sort(images, 0), np.sort(x, 0), atol=1e-5)
        seen[datasets.fingerprint()] = images
    assert not np.allclose(*seen.values())
    (tmp_path / "test/dog").rename(tmp_path / "test/bird")
    with pytest.raises(ValueError, match="trained on the classes cat, dog"):
        reader.validation(tmp_path / "test")


def test_class_folders_must_match_the_outputs(tmp_path):
    photos = stand_ins.write_photos(tmp_path, count=1) / "test"
    reader = Reader(classifier(3), "raw")

    with pytest.raises(ValueError, match=r"2 class folders \(cat, dog\).* 3 output"):
        reader.validation(photos)
    (photos / "cow").mkdir()
    assert list(read(reader, reader.validation(photos))[1]) == [0, 2]
