"""The named archs, without their output layers."""

from typing import Any

from unitprune.models.arch import Arch

Entry = list[Any]

_POOL, _WIDE_POOL, _FLAT, _DROP = ["MP", 2, 2], ["MP", 3, 2], ["F"], ["DO", 0.5]


def _valid(units: int, kernel: int = 3, **options: Any) -> Entry:
    return ["C", units, kernel, options]


def _same(units: int, kernel: int = 3, **options: Any) -> Entry:
    return _valid(units, kernel, padding="same", **options)


def _dense(*widths: int) -> list[Entry]:
    return [["D", width] for width in widths]


def _three_convs(width: int) -> list[Entry]:
    convs = _valid(width, 5), _valid(2 * width), _valid(4 * width)
    body = [entry for conv in convs for entry in (conv, _POOL)]
    return [*body, _FLAT, *_dense(16 * width, 4 * width)]


def _morcos(depths: tuple[int, ...]) -> list[Entry]:
    """Four stages from 64 units up. Each but the first starts with a stride."""
    return [
        _same(64 * 2**stage, strides=2) if stage and not index else _same(64 * 2**stage)
        for stage, depth in enumerate(depths)
        for index in range(depth)
    ]


def _vgg(depths: tuple[int, ...]) -> list[Entry]:
    blocks = zip((64, 128, 256, 512, 512), depths, strict=True)
    return [x for width, depth in blocks for x in (*[_same(width)] * depth, _POOL)]


_VGG_DEPTHS = {
    11: (1, 1, 2, 2, 2),
    13: (2, 2, 2, 2, 2),
    16: (2, 2, 3, 3, 3),
    19: (2, 2, 4, 4, 4),
}
_VGG_HEADS: dict[str, list[Any]] = {
    "": [_FLAT, ["D", 4096], _DROP, ["D", 4096], _DROP],
    "_convend": [_valid(4096, 7), _DROP, _same(4096, 1), _DROP, _FLAT],
    "_gapend": [["GA"]],
}

ARCHS: dict[str, Arch] = {
    "digits_conv": [_same(32), _same(64), _POOL, _FLAT, *_dense(128)],
    "small_conv": _three_convs(32),
    "medium_conv": _three_convs(64),
    "morcos_conv": [*_morcos((2, 3, 3, 3)), _FLAT],
    "morcos_convfc": [*_morcos((1, 2, 2, 2)), _FLAT, *_dense(1024, 128)],
    "alexnet_imagenet": [
        *(_valid(96, 11, strides=4), _WIDE_POOL, _valid(256, 5), _WIDE_POOL),
        *(_valid(384), _valid(384), _valid(256), _FLAT, *_dense(4096, 4096)),
    ],
    "alexnet_cifar10": [
        *(_same(96, 5, strides=2), _POOL, _same(256, 5), _POOL),
        *(_same(384), _same(384), _same(256), _FLAT, *_dense(256)),
    ],
    **{
        f"vgg_{layers}{suffix}": [*_vgg(depths), *head]
        for layers, depths in _VGG_DEPTHS.items()
        for suffix, head in _VGG_HEADS.items()
    },
}


def __getattr__(name: str) -> Arch:
    """Gives each arch as an attribute too: `model_defs.small_conv`."""
    if name in ARCHS:
        return ARCHS[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
