"""The peak memory of `prune()` on an endless stream of images.

python -m benchmarks.oneshot_memory DATA_FOLDER {resnet18,resnet50,vgg16}

`vgg16` has random weights, and is here for its dense layer of 25,088 inputs.
"""

import argparse
import itertools
import pathlib
import resource
import time

import keras

import unitprune
from benchmarks import oneshot_models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("model", choices=("resnet18", "resnet50", "vgg16"))
    parser.add_argument("--max_examples", type=int)
    args = parser.parse_args()
    is_vgg = args.model == "vgg16"
    model = (
        keras.applications.VGG16(weights=None)
        if is_vgg
        else oneshot_models.from_hub(args.model)
    )
    paths = itertools.cycle(sorted(args.data.glob("imagenet/calibration/*")))
    batches = (
        oneshot_models.read(list(itertools.islice(paths, 50)), "imagenet")
        for _ in itertools.count()
    )
    start = time.perf_counter()
    result = unitprune.prune(
        model,
        batches,
        keep_macs=0.5,
        edits="width",
        max_examples=args.max_examples,
        check_scaling=not is_vgg,
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{result.report}\n{time.perf_counter() - start:.0f} s, {peak:.1f} GB")


if __name__ == "__main__":
    main()
