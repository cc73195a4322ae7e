"""TensorFlow Lite Micro, through the optional package `tflite-micro`."""

import importlib.util
import re
import subprocess
import sys

# In a process of its own, since the runtime logs each arena that is too small, and can
# crash on one. It prints the smallest that runs, or 0.
_SEARCH = """
import os, sys
from tflite_micro.python.tflite_micro import runtime
content = sys.stdin.buffer.read()

def runs(size):
    if not (child := os.fork()):
        try:
            runtime.Interpreter.from_bytes(content, arena_size=size).invoke()
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(child, 0)[1]

low, high = 0, next((2**n for n in range(16, 31, 2) if runs(2**n)), 0)
while high - low > 16:
    middle = (low + high) // 32 * 16
    low, high = (low, middle) if runs(middle) else (middle, high)
print(high)
"""


def is_installed() -> bool:
    """Whether arenas can be measured."""
    return importlib.util.find_spec("tflite_micro") is not None


def smallest_arena(content: bytes) -> int:
    """The bytes of the smallest arena, a multiple of 16, in which a file runs."""
    done = subprocess.run(
        [sys.executable, "-c", _SEARCH], input=content, capture_output=True
    )
    if size := int(done.stdout.split()[-1]) if done.returncode == 0 else 0:
        return size
    log = done.stderr.decode(errors="replace")
    missing = re.search(r"Didn't find op for builtin opcode '(\w+)'", log)
    last = " ".join(log.strip().splitlines()[-2:])[:300]
    cause = f"it has no operator {missing[1]}" if missing else last
    raise ValueError(
        f"TensorFlow Lite Micro cannot run this model: {cause}. Replace the layer that "
        "needs that, or leave out the figures for flash and RAM."
    )
