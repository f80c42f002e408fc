"""float32 `scaled_dot_product_attention` under `enable`, against PyTorch's own, in wall time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..timing import Candidate, Row
from .programs import against_fp32

# Batch, heads, length, width, and whether it is causal.
SHAPES = (
    (8, 12, 1024, 64, True),
    (16, 16, 512, 64, False),
    (2, 16, 4096, 64, False),
    (2, 16, 2048, 128, True),
    (1, 8, 8192, 128, True),
)
_PASSES = {"forward": (1, 2.5), "forward and backward": (3.5, 1.5)}  # their work, and the target
_LARGEST_ERROR = 1e-5  # far above FP32's, and below TF32's


def candidate(shape: tuple[int, ...], trains: bool, is_causal: bool) -> Candidate:
    """Its check compares two heads with float64."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        out = scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return [out, *torch.autograd.grad(out, (q, k, v), gradients[q.dtype])] if trains else [out]

    *operands, d_out = torch.randn(4, *shape, device="cuda")
    gradients = {torch.float32: d_out, torch.float64: d_out[:1, :2].double()}
    exact = attend(*(x[:1, :2].double().requires_grad_(trains) for x in operands))
    operands = [x.detach().requires_grad_(trains) for x in operands]

    @torch.no_grad()
    def check(results: list[Tensor]) -> float:
        pairs = zip(results, exact, strict=True)
        error = float(torch.stack([(x[:1, :2] - y).norm() / y.norm() for x, y in pairs]).max())
        if not error <= _LARGEST_ERROR:
            raise AssertionError(f"a timed result errs by {error:.1e}")
        return error

    return Candidate(lambda: attend(*operands), check)


def speed() -> Iterator[Row]:
    torch.manual_seed(0)
    for passes, (work, least) in _PASSES.items():
        for batch, heads, length, width, is_causal in SHAPES:
            operation = candidate((batch, heads, length, width), work > 1, is_causal)
            row = against_fp32(operation, least)
            flops = work * 4 * batch * heads * length**2 * width / (1 + is_causal)
            yield {
                "passes": passes,
                "shape": f"{batch}×{heads}×{length}×{width}{', causal' * is_causal}",
                "GFLOP/s": flops / row["ms"] / 1e6,
                **row,
            }
