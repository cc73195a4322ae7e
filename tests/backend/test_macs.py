"""TensorFlow's counter is in `graph/test_costs.py`, and PyTorch's in `extras`."""

from tests import cost_cases


def test_jax_counts_every_case():
    cost_cases.check_on("jax")
