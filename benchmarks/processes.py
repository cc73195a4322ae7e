"""Times whole processes, start-up included."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Usage:
    """What a process took and printed."""

    seconds: float
    peak_gb: float
    output: str


def measure(arguments: Sequence[Any], onednn: str | None = None) -> Usage:
    """Runs `python ARGUMENTS`. `onednn` None leaves that choice to the process."""
    env = {k: v for k, v in os.environ.items() if k != "TF_ENABLE_ONEDNN_OPTS"}
    if onednn is not None:
        env["TF_ENABLE_ONEDNN_OPTS"] = onednn
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], env=env, stdout=out, stderr=err
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{arguments} failed:\n{err.read()}")
        return Usage(seconds, usage.ru_maxrss * 1024 / 1e9, out.read())


def unitprune(
    command: str, outdir: Any, config: str, bindings: Mapping[str, Any]
) -> list[str]:
    """The arguments of one of the four experiment commands."""
    flags = [f"--gin_binding={key}={value!r}" for key, value in bindings.items()]
    return [
        "-m",
        "unitprune",
        command,
        f"--outdir={outdir}",
        f"--gin_config={config}",
        *flags,
    ]
