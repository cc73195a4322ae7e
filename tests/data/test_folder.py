import io
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

from tests import stand_ins
from unitprune import data
from unitprune.data import photos

PHOTOMETRIC, SAMPLE_FORMAT = 262, 339  # TIFF tags.


def open_folder(path, **options):
    return data.get_datasets(
        "folder", data_dir=path, image_size=8, scaling="raw", **options
    )


def decoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return photos.decode(file.getvalue(), 224)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("L", 90, "PNG", [90, 90, 90]),
        ("I;16", 90 * 257, "PNG", [90, 90, 90]),
        ("RGBA", (200, 0, 0, 255), "PNG", [200, 0, 0]),
        ("RGBA", (200, 0, 0, 0), "PNG", [255, 255, 255]),
        ("CMYK", (0, 255, 255, 0), "JPEG", [255, 0, 0]),
        ("RGB", (0, 0, 255), "GIF", [0, 0, 255]),
    ],
)
def test_photos_decode_as_a_viewer_shows_them(mode, colour, kind, expected):
    pixels = decoded(Image.new(mode, (4, 3), colour), kind)

    np.testing.assert_allclose(pixels, np.broadcast_to(expected, (3, 4, 3)), atol=2)


def test_exif_rotation_is_applied():
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # Turn clockwise to view, so the left half becomes the top.

    pixels = decoded(image, "JPEG", exif=exif)

    assert (
        pixels.shape == (32, 16, 3)
        and pixels[:12].min() > 250
        and pixels[20:].max() < 5
    )


def test_a_real_folder(tmp_path):
    for split, count in (("Train", 30), ("val", 2)):
        for name, grey in (("dog", 200), ("cat", 50)):
            folder = tmp_path / split / name / "2024 trip"
            folder.mkdir(parents=True)
            for index in range(count):
                Image.new("L", (10 + index, 20), grey).save(folder / f"é{index}.JPG")
            for litter in ("._a.jpg", ".DS_Store", "Thumbs.db", "notes.txt"):
                (folder / litter).write_text("not an image")
        (tmp_path / split / ".ipynb_checkpoints").mkdir()

    datasets = open_folder(tmp_path, val_size=10)

    ((images, labels),) = datasets[2]
    assert datasets.info.class_names == ("cat", "dog") and set(labels.numpy()) == {0, 1}
    assert images.shape == (10, 8, 8, 3)
    np.testing.assert_allclose(images[:, 4, 4, 0], np.where(labels, 200, 50), atol=1)
    assert sum(len(y) for _, y in datasets[0]) == 60


def test_every_unreadable_file_is_named_at_once(tmp_path):
    cats = stand_ins.write_photos(tmp_path) / "train" / "cat"
    (cats / "0.png").write_bytes((cats / "0.png").read_bytes()[:150])
    (cats / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (cats / "empty.jpg").touch()

    with pytest.raises(
        ValueError, match=r"3 image file.*0\.png.*empty\.jpg.*phone\.HEIC"
    ):
        open_folder(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: (p / "test/dog").rename(p / "test/Dog"), "train: dog. .*other: Dog"),
        (lambda p: shutil.rmtree(p / "test"), "no folder named test or val"),
        (lambda p: (p / "train/bird").mkdir(), "bird holds no photos"),
        (lambda p: shutil.copy(p / "train/cat/0.png", p / "train"), "outside: 0.png"),
        (shutil.rmtree, "data_dir"),
    ],
)
def test_wrong_layouts(tmp_path, damage, message):
    damage(stand_ins.write_photos(tmp_path))

    with pytest.raises(ValueError, match=message):
        open_folder(tmp_path)


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    before = open_folder(stand_ins.write_photos(tmp_path / "a")).fingerprint()
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert open_folder(moved).fingerprint() == before

    shutil.copy(moved / "train/cat/0.png", moved / "train/cat/1.png")

    assert open_folder(moved).fingerprint() != before


@pytest.mark.parametrize(
    ("pixels", "tags"),
    [
        (np.full((3, 4), 0.5, np.float32), {}),
        (np.full((3, 4), 200, np.int32), {}),
        (np.full((3, 4), 200, np.uint16), {SAMPLE_FORMAT: 2}),
        (np.full((3, 4), 200, np.uint8), {SAMPLE_FORMAT: 2}),
    ],
)
def test_a_tiff_with_no_known_range_is_refused(tmp_path, pixels, tags):
    path = stand_ins.write_photos(tmp_path) / "train/cat/scan.tif"
    Image.fromarray(pixels).save(path, tiffinfo=tags)

    with pytest.raises(ValueError, match=r"black and white in .*scan\.tif.*\.npy"):
        open_folder(tmp_path)


@pytest.mark.parametrize(("photometric", "grey"), [(1, 90), (0, 255 - 90)])
def test_a_16_bit_tiff(photometric, grey):
    image = Image.fromarray(np.full((3, 4), 90 * 257, np.uint16))

    assert (decoded(image, "TIFF", tiffinfo={PHOTOMETRIC: photometric}) == grey).all()


def test_labels_are_those_of_keras_however_accents_are_stored(tmp_path):
    apart, joined = "e\u0301te\u0301", "\u00e9t\u00e9"
    for split, summer in (("train", apart), ("test", joined)):
        for name, grey in ((summer, 10), ("hiver", 20), ("Zoo", 30)):
            (tmp_path / split / name).mkdir(parents=True)
            Image.new("L", (8, 8), grey).save(tmp_path / split / name / "0.png")
    loader = keras.utils.image_dataset_from_directory(tmp_path / "train", verbose=False)

    datasets = open_folder(tmp_path)

    assert datasets.info.class_names == ("Zoo", joined, "hiver")
    for batches in (loader, datasets[2], datasets[3]):
        ((x, y),) = batches
        assert [round(float(x[i, 0, 0, 0])) for i in np.argsort(y)] == [30, 10, 20]


def test_a_folder_that_keras_would_count_as_a_class_is_refused(tmp_path):
    (stand_ins.write_photos(tmp_path) / "train/__MACOSX").mkdir()

    with pytest.raises(ValueError, match="train/__MACOSX is no class"):
        open_folder(tmp_path)
