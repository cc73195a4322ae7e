"""Makes `python -m unitprune.experiments.train` the command `unitprune train`."""

import runpy
import sys


def run_command(name: str) -> None:
    """Runs a command with this process's flags, and exits.

    A module calls it before its other imports: the command must be the one to start
    TensorFlow, and gin must not get each function a second time from `__main__`.
    """
    sys.argv.insert(1, name)
    runpy.run_module("unitprune", run_name="__main__")
