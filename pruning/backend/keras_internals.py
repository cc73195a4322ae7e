"""Every use of something that Keras does not make public.

`tests/backend/test_keras_internals.py` has a contract test for each.
"""

from typing import Any

import keras


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The very objects that `compile` was given, by its arguments' names.

    `get_compile_config` serialises them, which loses a user's own functions.
    """
    config = getattr(model, "_compile_config", None) if model.compiled else None
    return {} if config is None else dict(config.config)


def higher_is_better(metric: keras.Metric) -> bool | None:
    """Which way a metric improves, if it says so, as it does to `EarlyStopping`."""
    return {"up": True, "down": False}.get(getattr(metric, "_direction", ""))
