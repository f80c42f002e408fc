"""float32 convolutions under `enable`, against cuDNN, in GPU time from graph replays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import replays
from ..timing import Candidate, Row, against_peers
from .programs import under

_LARGEST_ERROR = 1e-5  # far above FP32's, and below TF32's


class Layer(NamedTuple):
    network: str
    images: int
    given: int  # channels
    made: int
    side: int  # of the input
    taps: int
    stride: int = 1
    is_transposed: bool = False

    def __str__(self) -> str:
        kind = ", transposed" * self.is_transposed + f", stride {self.stride}" * (self.stride > 1)
        sizes = f"{self.given} to {self.made}, {self.side}², {self.taps}×{self.taps}"
        return f"{self.network}: {sizes}{kind}"


def _resnet() -> Iterator[Layer]:
    """Its distinct layers with 64 channels or more, on 32 images."""
    given, side = 64, 56
    for width in 64, 128, 256, 512:
        stride = 1 + (width > 64)
        sizes: list[tuple[Any, ...]] = [(given, width, side, 1), (width, width, side, 3, stride)]
        sizes.append((given, 4 * width, side, 1, stride))
        given, side = 4 * width, side // stride
        sizes += (width, given, side, 1), (given, width, side, 1), (width, width, side, 3)
        yield from (Layer("ResNet-50", 32, *x) for x in sizes)


def _unet() -> Iterator[Layer]:
    """Likewise those of the U-Net among the whole programs."""
    for width, side in (64, 128), (128, 64), (256, 32), (512, 16):
        yield Layer("U-Net", 16, width, width, side, 3)
        if width > 64:
            yield Layer("U-Net", 16, width // 2, width, side, 3)
            yield Layer("U-Net", 16, width, width // 2, side, 2, 2, True)
            yield Layer("U-Net", 16, width, width // 2, 2 * side, 3)


LAYERS = tuple(dict.fromkeys([*_resnet(), *_unet()]))


def candidates(layer: Layer, layout: torch.memory_format) -> dict[str, Candidate]:
    """Each runs the forward pass and both gradients. Its check compares parts with float64."""
    _, images, given, made, side, taps, stride, is_transposed = layer
    settings = [stride] * 2, [(taps - 1) // 2] * 2, [1, 1], is_transposed, [0, 0], 1

    def run(x: Tensor, w: Tensor, d_y: Tensor) -> list[Tensor]:
        wanted = [True, True, False]
        gradients = torch.ops.aten.convolution_backward(d_y, x, w, None, *settings, wanted)
        return [torch.ops.aten.convolution(x, w, None, *settings), *gradients[:2]]

    shapes = (
        (images, given, side, side),
        (*(made, given)[:: -1 if is_transposed else 1], taps, taps),
    )
    x, w = (torch.randn(own, device="cuda").contiguous(memory_format=layout) for own in shapes)
    d_y = torch.randn_like(torch.ops.aten.convolution(x, w, None, *settings))
    exact = run(x.relu_().double(), w.double(), d_y.double())

    def error(results: list[Tensor]) -> float:
        pairs = zip(results, exact, strict=True)
        return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())

    def check(results: list[Tensor]) -> float:
        if not (found := error(results)) <= _LARGEST_ERROR:
            raise AssertionError(f"a timed result of {layer} errs by {found:.1e}")
        return found

    def candidate(setting: str) -> Candidate:
        def run_under() -> list[Tensor]:
            with under(setting):
                return run(x, w, d_y)

        return Candidate(run_under, check if setting == "tau=0" else error)

    return {x: candidate(x) for x in ("tau=0", "FP32", "TF32")}


def speed() -> Iterator[Row]:
    torch.manual_seed(0)
    for layer in LAYERS:
        ours, strict, loose = replays.race(candidates(layer, torch.contiguous_format), 3).values()
        yield {
            "shape": str(layer),
            **against_peers("tau=0", ours, strict, loose),
            "error": ours.error,
            "FP32 error": strict.error,
        }
