"""Every model of the zoo goes to every format, and matches Keras at two batch sizes."""

import pytest

from tests import zoo
from unitprune import exporting


@pytest.mark.parametrize("file", ["m.tflite", "m.onnx", "saved"])
@pytest.mark.parametrize("name", zoo.MODELS)
def test_the_zoo(tmp_path, name, file):
    model = zoo.MODELS[name]()

    # The export itself compares a batch, and then a single example.
    assert exporting.export(model, tmp_path / file).difference < 1e-3
