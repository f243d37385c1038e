"""The layers that are timed."""

import dataclasses
import math
from typing import Literal

ENSEMBLE = 8
_SHORT_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


@dataclasses.dataclass(frozen=True)
class Case:
    """One layer.

    Attributes:
      shape: x's shape in one model.
      layers: how often the suite's network holds this layer.
      masked: whether sequences of random length are padded along axis 1.
      vmap: "ensemble" maps over models; "named" maps over the batch, with an axis name.
    """

    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    activation: str | None = "relu"
    residual: bool = False
    channels_first: bool = False
    layers: int = 1
    masked: bool = False
    vmap: Literal["ensemble", "named"] | None = None

    @property
    def axis(self) -> int:
        return 1 if self.channels_first else len(self.shape) - 1

    @property
    def leading(self) -> tuple[int, ...]:
        return (ENSEMBLE,) if self.vmap == "ensemble" else ()

    @property
    def tensor_bytes(self) -> int:
        return math.prod(self.leading + self.shape) * (4 if self.dtype == "float32" else 2)

    @property
    def floor_bytes(self) -> int:
        """Forward reads x and writes y; backward reads x and dy and writes dx."""
        return (7 if self.residual else 5) * self.tensor_bytes

    @property
    def name(self) -> str:
        words = [
            "×".join(map(str, self.shape)),
            _SHORT_TYPES[self.dtype],
            self.channels_first and "channels first",
            self.residual and "add",
            self.activation,
            self.masked and "masked",
            self.vmap,
        ]
        return " ".join(word for word in words if word)

    def shrunk(self) -> "Case":
        """A tiny version, for a dry run."""
        return dataclasses.replace(self, shape=tuple(min(size, 8) for size in self.shape))


def _resnet(side: int, channels: int, layers: int = 1, **options) -> Case:
    return Case((128, side, side, channels), layers=layers, **options)


def _first(*shape: int, **options) -> Case:
    return Case(shape, channels_first=True, **options)


_BLOCK_ENDS = [(56, 256, 3), (28, 512, 4), (14, 1024, 6), (7, 2048, 3)]

RESNET50 = [
    _resnet(112, 64, 1),
    _resnet(56, 64, 6),
    _resnet(56, 128, 1),
    _resnet(28, 128, 7),
    _resnet(28, 256, 1),
    _resnet(14, 256, 11),
    _resnet(14, 512, 1),
    _resnet(7, 512, 5),
    *(_resnet(*end, residual=True) for end in _BLOCK_ENDS),
    *(_resnet(side, channels, activation=None) for side, channels, _ in _BLOCK_ENDS),
]

WIDE = [
    # Images in the other two types.
    Case((64, 56, 56, 64), "float32"),
    Case((64, 14, 14, 1024), "float32", residual=True),
    Case((128, 32, 32, 16), "float32"),
    Case((128, 28, 28, 128), "float16"),
    Case((128, 7, 7, 2048), "float16", residual=True),
    Case((2, 512, 512, 32), "float16"),
    # Channels first.
    _first(64, 64, 56, 56),
    _first(64, 256, 56, 56, residual=True),
    _first(128, 256, 14, 14),
    _first(128, 512, 7, 7),
    _first(128, 2048, 7, 7, dtype="float16", residual=True),
    _first(64, 128, 28, 28, dtype="float32"),
    _first(32, 192, 35, 35, dtype="float32"),
    _first(32, 3, 224, 224, dtype="float32", activation=None),
    # MobileNetV2.
    Case((128, 112, 112, 32), activation="relu6"),
    Case((128, 56, 56, 144), activation="relu6"),
    Case((128, 56, 56, 24), activation=None, residual=True),
    Case((128, 14, 14, 576), activation="relu6"),
    Case((128, 7, 7, 960), "float16", activation="relu6"),
    # EfficientNet-B0.
    Case((64, 112, 112, 96), activation="silu"),
    Case((128, 28, 28, 240), activation="silu"),
    Case((128, 28, 28, 40), activation=None),
    Case((128, 14, 14, 672), activation="silu"),
    Case((128, 7, 7, 1152), "float32", activation="silu"),
    # Channel counts that suit no vector load.
    Case((64, 224, 224, 3), activation=None),
    Case((64, 56, 56, 35)),
    Case((64, 28, 28, 35), "float32", residual=True),
    Case((128, 28, 28, 100), "float16"),
    # Sequences.
    Case((64, 1024, 256), activation="silu"),
    Case((32, 999, 80), "float32"),
    Case((64, 500, 512), activation="silu", masked=True),
    _first(32, 256, 4096, dtype="float16"),
    _first(64, 128, 1001),
    # Volumes.
    Case((4, 64, 64, 64, 32)),
    Case((8, 16, 28, 28, 128), "float16", residual=True),
    _first(2, 32, 96, 96, 96, dtype="float16"),
    # Multi-layer perceptrons.
    Case((512, 1024), "float32"),
    Case((256, 2048), "float32"),
    Case((4096, 4096)),
    Case((65536, 256), "float16"),
    Case((16384, 100), "float32"),
    # Tiny.
    Case((32, 64), "float32"),
    Case((8, 8, 8, 16), "float32"),
    _first(16, 32, 4, 4, activation=None),
    # Ensembles.
    Case((256, 1024), "float32", vmap="ensemble"),
    Case((32, 28, 28, 64), vmap="ensemble"),
]

VMAP = [
    Case((128, 32, 32, 64), vmap="ensemble"),
    _resnet(56, 64, vmap="named"),
    _resnet(28, 512, residual=True, vmap="named"),
    _resnet(14, 256, vmap="named"),
    _resnet(7, 2048, residual=True, vmap="named"),
]

# Pairs: about 100 MB, then ten times the batch.
SCALING = [
    dataclasses.replace(case, shape=(case.shape[0] * factor, *case.shape[1:]))
    for case in (Case((256, 56, 56, 64)), _first(64, 256, 56, 56, residual=True))
    for factor in (1, 10)
]

ACTIVATIONS = [
    _resnet(side, channels, activation=activation)
    for activation in ("leaky_relu", "elu", "hard_swish", "gelu", "exact_gelu", "mish")
    for side, channels in ((56, 64), (28, 128), (14, 256))
]

SUITES = {
    "resnet50": RESNET50,
    "activations": ACTIVATIONS,
    "wide": WIDE,
    "vmap": VMAP,
    "scaling": SCALING,
}
