"""The stock layers that lock the units that reach them, each with its reason."""

from typing import Any

import keras

from unitprune.graph.groups.flow import Flow
from unitprune.graph.groups.rules import pixel_shuffle
from unitprune.graph.groups.rules.registry import layers, rule

REASONS = {
    "is made for images, not for a layer's units": """AugMix AutoContrast
        ContrastLimitedAdaptiveHistogramEqualization CutMix Equalization
        MaxNumBoundingBoxes MixUp Mosaic RandAugment RandomBrightness
        RandomColorDegeneration RandomColorJitter RandomContrast RandomElasticTransform
        RandomErasing RandomGaussianBlur RandomGrayscale RandomHue RandomInvert
        RandomPerspective RandomPosterization RandomSaturation RandomSharpness
        Solarization""",
    "turns raw values into features, and the position of each matters": """
        CategoryEncoding Discretization HashedCrossing Hashing IntegerLookup
        MelSpectrogram STFTSpectrogram StringLookup TextVectorization""",
    "runs code that cannot be followed. Use layers or `keras.ops` in its place": """
        FlaxLayer JaxLayer Lambda Layer Pipeline TFSMLayer TorchModuleWrapper
        Wrapper""",
    "runs a cell of any kind. SimpleRNN, GRU, LSTM and ConvLSTM can be pruned": """
        GRUCell LSTMCell RNN SimpleRNNCell StackedRNNCells""",
    "sums over them, in a product of activations": "AdditiveAttention Attention",
    "has several output axes": "GroupQueryAttention MultiHeadAttention",
    "decides from all of them which steps are padding": "Masking",
    "uses one matrix for its input and its output": "ReversibleEmbedding",
    "scales its kernel by a norm that any cut would change": """
        SpectralNormalization TernaryDense""",
}
# They multiply no matrices, and most cannot be traced outside TensorFlow.
_WITHOUT_MACS = layers(
    """CategoryEncoding Discretization HashedCrossing Hashing IntegerLookup Masking
    StringLookup TextVectorization"""
)


def _register(reason: str, names: str) -> None:
    @rule(*layers(names))
    def locked(layer: Any, flow: Flow) -> None:
        flow.obstacle(reason)
        if isinstance(layer, tuple(_WITHOUT_MACS)):
            flow.cost([0])
        elif isinstance(layer, keras.layers.Lambda):
            pixel_shuffle.recognize(layer, flow)


for _reason, _names in REASONS.items():
    _register(_reason, _names)
