"""The public calls on PyTorch, without TensorFlow, for the whole zoo."""

import pytest

from tests import backends

JOBS = [*backends.ZOO_JOBS, *backends.CHECKS]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return backends.run_on("torch", JOBS, tmp_path_factory.mktemp("torch"))


@pytest.mark.parametrize("job", JOBS)
def test_it_does_as_tensorflow_does(job, results):
    backends.assert_as_on_tensorflow(job, results)
