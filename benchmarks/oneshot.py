"""`prune()` with default settings against Torch-Pruning, with no fine-tuning.

python -m benchmarks.oneshot DATA_FOLDER RESNET56.keras [MODEL...]

Each row is one whole call, timed beside one `model.predict` of the same images.
Peak memory is the process's so far, with the benchmark's own images, so give one
model for each run to measure it. See `oneshot_models` for the data.
"""

import argparse
import pathlib
import resource
import time

import numpy as np

import unitprune
from benchmarks import oneshot_models
from benchmarks.oneshot_models import Case


def _top1(logits: np.ndarray, case: Case) -> str:
    return f"{100 * np.mean(logits.argmax(-1) == case.labels):.1f}"


def ours(name: str, case: Case) -> None:
    """Prints the rows of `prune()`."""
    case.model.predict(case.calibration[:40], verbose=0)  # Compiles, and is not timed.
    start = time.perf_counter()
    case.model.predict(case.calibration, verbose=0)
    predict = time.perf_counter() - start
    full = _top1(case.model.predict(case.images, verbose=0), case)
    print(f"{name}: top-1 {full}, predict {predict:.1f} s", flush=True)
    for share in oneshot_models.BUDGETS[name]:
        start = time.perf_counter()
        result = unitprune.prune(
            case.model, case.calibration, keep_macs=share, verbose=False
        )
        seconds = time.perf_counter() - start
        before, after = result.report.before, result.report.after
        print(
            f"{name} unitprune: MACs {after.macs / before.macs:.3f}, "
            f"top-1 {_top1(result.model.predict(case.images, verbose=0), case)}, "
            f"{seconds:.0f} s ({seconds / predict:.1f} predicts), "
            f"latency x{after.latency_ms / before.latency_ms:.2f}, "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB",
            flush=True,
        )


def peer(name: str, case: Case) -> None:
    """Prints the rows of Torch-Pruning."""
    from benchmarks import torch_pruning_peer as torch_side

    shares = oneshot_models.BUDGETS[name]
    for share, setting in [
        (x, s) for x in shares for s in torch_side.SETTINGS[name, x]
    ]:
        start = time.perf_counter()
        net, reached = torch_side.prune(case.model, case.calibration, share, setting)
        seconds = time.perf_counter() - start
        top1 = _top1(torch_side.predict(net, case.images), case)
        print(
            f"{name} Torch-Pruning {setting}: MACs {reached:.3f}, top-1 {top1}, "
            f"{seconds:.0f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("resnet56", type=pathlib.Path)
    parser.add_argument("models", nargs="*", default=list(oneshot_models.BUDGETS))
    parser.add_argument("--only", choices=("ours", "peer"))
    args = parser.parse_args()
    for name in args.models:
        case = oneshot_models.load(name, args.data, args.resnet56)
        for side in (ours, peer):
            if args.only in (None, side.__name__):
                side(name, case)


if __name__ == "__main__":
    main()
