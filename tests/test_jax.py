"""The public calls on JAX, without TensorFlow. `tests/extras` has the whole zoo."""

import pytest

from tests import backends

SLOW = "padded_and_stateful_sequences_are_pruned_and_fine_tuned"
JOBS = [
    "cut:composite",
    "cut:pooled",
    "prune:pooled",
    *(name for name in backends.CHECKS if name != SLOW),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return backends.run_on("jax", JOBS, tmp_path_factory.mktemp("jax"))


@pytest.mark.parametrize("job", JOBS)
def test_jax_does_as_tensorflow_does(job, results):
    backends.assert_as_on_tensorflow(job, results)
