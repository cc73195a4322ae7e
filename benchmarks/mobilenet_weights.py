"""Writes timm's MobileNetV2 weights for `keras.applications`: OUTPUT.weights.h5

This needs huggingface_hub and safetensors. timm pads strides on the other side, which
a new head learns to live with.
"""

import re
import sys

import huggingface_hub
import keras
import safetensors.numpy

# From inputs of -1 to 1 to roughly the spread that timm trained with.
INPUT_SCALE = 0.5 / 0.226
IN_BLOCK = ("conv_pw", "conv_dw", "conv_pwl")


def main() -> None:
    """Pairs the layers by their order."""
    path = huggingface_hub.hf_hub_download(
        "timm/mobilenetv2_100.ra_in1k", "model.safetensors"
    )
    stored = safetensors.numpy.load_file(path)
    pairs = [("conv_stem", "bn1")]
    for block in sorted(
        {m[0] for key in stored if (m := re.match(r"blocks\.\d+\.\d+", key))}
    ):
        convs = (
            IN_BLOCK if f"{block}.conv_pwl.weight" in stored else ("conv_dw", "conv_pw")
        )
        pairs += [
            (f"{block}.{x}", f"{block}.bn{i}") for i, x in enumerate(convs, start=1)
        ]
    model = keras.applications.MobileNetV2(
        (128, 128, 3), include_top=False, weights=None
    )
    layers = iter(layer for layer in model.layers if layer.weights)
    for conv, norm in [*pairs, ("conv_head", "bn2")]:
        kernel, layer = stored[f"{conv}.weight"].transpose(2, 3, 1, 0), next(layers)
        scale = INPUT_SCALE if conv == "conv_stem" else 1
        layer.set_weights([scale * kernel.reshape(layer.kernel.shape)])
        names, layer = ("weight", "bias", "running_mean", "running_var"), next(layers)
        *values, variance = (stored[f"{norm}.{name}"] for name in names)
        layer.set_weights([*values, variance + 1e-5 - layer.epsilon])
    model.save_weights(sys.argv[1])


if __name__ == "__main__":
    main()
