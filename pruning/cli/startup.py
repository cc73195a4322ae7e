"""Starts TensorFlow for a command: quietly, and with its fastest CPU kernels."""

import importlib
import os
import platform
import sys


def start_tensorflow() -> None:
    """Imports TensorFlow. Set TF_CPP_MIN_LOG_LEVEL=0 to see what it has to say."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if platform.machine().lower() in ("x86_64", "amd64"):
        # TensorFlow leaves oneDNN off on processors with only AVX2, where it helps too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0":
        return
    # Some lines are written before that level is read, straight to the descriptor.
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        importlib.import_module("tensorflow").config.list_physical_devices()
    finally:
        os.dup2(saved, 2)
        os.close(saved)
