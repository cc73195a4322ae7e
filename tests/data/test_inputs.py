import numpy as np
import pytest
from PIL import Image

from tests import zoo
from unitprune.data.inputs import Reader
from unitprune.graph.examples import Examples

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

    assert x.shape == (10, 6, 4, 1) and set(np.unique(x)) == {-1, 1}
    assert len(read(reader, reader.examples(tmp_path / "a"))[0]) == 10
    np.testing.assert_array_equal(everything[:, 0, 0, 0], 2 * labels - 1)
    with pytest.raises(ValueError, match="needs --scaling"):
        Reader(model).examples(tmp_path)
    with pytest.raises(ValueError, match="Give --image_size"):
        Reader(zoo.chain((None, None, 3), zoo.conv(2)), "raw").examples(tmp_path)
