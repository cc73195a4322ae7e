"""Torch-Pruning 1.6.1 on a Keras ResNet's weights: pip install torch torch-pruning."""

from typing import Any

import numpy as np
import torch
import torch_pruning
from torch.nn import functional

from unitprune.graph.execution.nodes import Node
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Structure

_BATCH = 50

# For each row, what won among 16 settings: importance, ranking, and whether residual
# channels are pruned.
_RANKINGS = ("global", "isomorphic")
SETTINGS = {
    ("resnet56", 0.5): [("magnitude", "global", False)],
    ("resnet56", 0.4): [("magnitude", "local", False)],
    ("resnet18", 0.667): [("taylor", each, False) for each in _RANKINGS],
    ("resnet18", 0.5): [("taylor", each, True) for each in _RANKINGS],
    ("resnet50", 0.667): [("taylor", each, False) for each in _RANKINGS],
    ("resnet50", 0.5): [("taylor", each, False) for each in _RANKINGS],
}


class Mirror(torch.nn.Module):
    """A traced Keras ResNet as a PyTorch module with the same weights."""

    def __init__(self, structure: Structure) -> None:
        super().__init__()
        self.network = structure.network
        self.parts = torch.nn.ModuleList(self._module(n) for n in self.network.nodes)
        self.by_node = dict(zip(self.network.nodes, self.parts, strict=True))
        self.eval().to(memory_format=torch.channels_last)

    def _module(self, node: Node) -> torch.nn.Module:
        op, kind = node.op, type(node.op).__name__
        weights = [torch.from_numpy(w.numpy()) for w in getattr(op, "weights", ())]
        if kind == "Conv2D":
            *size, inputs, outputs = weights[0].shape
            module = torch.nn.Conv2d(
                inputs, outputs, size, op.strides, bias=op.use_bias
            )
            weights[0] = weights[0].permute(3, 2, 0, 1)
        elif kind == "Dense":
            module, weights[0] = torch.nn.Linear(*weights[0].shape), weights[0].T
        elif kind == "BatchNormalization":
            module = torch.nn.BatchNorm2d(len(weights[0]), op.epsilon, momentum=None)
        else:
            return torch.nn.Identity()
        for target, value in zip(module.state_dict().values(), weights, strict=False):
            target.copy_(value)
        return module

    def _call(self, node: Node, xs: list[Any]) -> list[Any]:
        op, kind, x = node.op, type(node.op).__name__, xs[0]
        if kind in ("Conv2D", "MaxPooling2D") and op.padding == "same":
            window = op.kernel_size[0] if kind == "Conv2D" else op.pool_size[0]
            total = max(window - 1 - (x.shape[-1] - 1) % op.strides[0], 0)
            x = functional.pad(x, (total // 2, total - total // 2) * 2) if total else x
        if kind == "ZeroPadding2D":
            x = functional.pad(x, (*op.padding[1], *op.padding[0]))
        elif kind == "MaxPooling2D":
            x = functional.max_pool2d(x, op.pool_size, op.strides)
        elif kind == "GlobalAveragePooling2D":
            x = functional.adaptive_avg_pool2d(x, 1).flatten(1)
        elif kind == "Normalization":
            mean, variance = (
                torch.tensor(np.reshape(v, (-1, 1, 1))) for v in (op.mean, op.variance)
            )
            x = (x - mean) / variance.sqrt()
        elif kind == "Add":
            x = x + xs[1]
        elif kind in ("ReLU", "Activation"):
            x = functional.relu(x)
        return [self.by_node[node](x)]

    def forward(self, images: Any) -> Any:
        given = {self.network.inputs[0]: images.permute(0, 3, 1, 2)}
        return self.network.run(given, self.network.outputs, self._call)[0]


@torch.no_grad()
def predict(net: Mirror, images: np.ndarray) -> np.ndarray:
    """The logits."""
    return torch.cat([net(x) for x in torch.from_numpy(images).split(_BATCH)]).numpy()


def _macs(net: Mirror, example: Any) -> int:
    counts = []

    def count(module: Any, _: Any, output: Any) -> None:
        counts.append(output.numel() * module.weight[0].numel())

    products = [
        m for m in net.parts if isinstance(m, torch.nn.Conv2d | torch.nn.Linear)
    ]
    hooks = [module.register_forward_hook(count) for module in products]
    with torch.no_grad():
        net(example)
    for hook in hooks:
        hook.remove()
    return sum(counts)


# A model's gradients serve all its settings and budgets.
_SCORED: dict[tuple[int, str], tuple[Structure, Mirror]] = {}


def _scored(model: Any, images: np.ndarray, criterion: str) -> tuple[Structure, Mirror]:
    """The model in PyTorch, with the gradients that Taylor scores need."""
    structure, _ = discovery.open_model(model, images[:1])
    full = Mirror(structure)
    np.testing.assert_allclose(predict(full, images[:2]), model(images[:2]), atol=1e-2)
    if criterion == "taylor":
        for x in torch.from_numpy(images).split(_BATCH // 2):
            logits = full(x)
            functional.cross_entropy(logits, logits.argmax(1)).backward()
    return structure, full


def prune(
    model: Any, images: np.ndarray, share: float, setting: tuple[str, str, bool]
) -> tuple[Mirror, float]:
    """Prunes to the largest model within the MACs, and re-estimates batch norm.

    Returns:
        The network, and the share of the MACs that it has.
    """
    criterion, ranking, residual = setting
    if (id(model), criterion) not in _SCORED:
        _SCORED[id(model), criterion] = _scored(model, images, criterion)
    structure, full = _SCORED[id(model), criterion]
    example = torch.from_numpy(images[:1])
    spared = [
        g
        for g in structure.groups
        if g.locked or (len(g.producers) > 1 and not residual)
    ]

    def at(ratio: float) -> tuple[Mirror, float]:
        net = Mirror(structure)
        for copy, parameter in zip(net.parameters(), full.parameters(), strict=True):
            copy.grad = None if parameter.grad is None else parameter.grad.clone()
        importance = torch_pruning.importance
        torch_pruning.pruner.BasePruner(
            net,
            example,
            importance.GroupTaylorImportance()
            if criterion == "taylor"
            else importance.GroupMagnitudeImportance(),
            global_pruning=ranking != "local",
            isomorphic=ranking == "isomorphic",
            pruning_ratio=ratio,
            ignored_layers=[
                net.by_node[n] for g in spared for n in structure.producers[g]
            ],
        ).step()
        return net, _macs(net, example) / _macs(full, example)

    low, high = 0.0, 0.9
    for _ in range(8):
        middle = (low + high) / 2
        low, high = (low, middle) if at(middle)[1] <= share else (middle, high)
    net, reached = at(high)
    for module in net.parts:
        if isinstance(module, torch.nn.BatchNorm2d):
            module.reset_running_stats()
    predict(net.train(), images)
    return net.eval(), reached
