"""A flax MLP under jit, with XLA's own products and with `tsr_cutlass.jax.dot_general`."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..timing import Candidate, Row, race

WIDTH, LAYERS, ROWS = 4096, 4, 8192
MOST_ERROR = 1e-2  # far above rounding, and far below a wrong result

# Ours, its peer, and the least ratio of their speeds.
_TARGETS = ("tau=0", "FP32", 3.0), ("tau=2e-3", "TF32", 1.2)


def _products() -> dict[str, dict[str, Any]]:
    """What each candidate passes to its layers."""
    from tsr_cutlass.jax import dot_general

    return {
        "FP32": {"precision": "float32"},
        "TF32": {"precision": "tensorfloat32"},
        "tau=0": {"dot_general": functools.partial(dot_general, tau=0)},
        "tau=2e-3": {"dot_general": functools.partial(dot_general, tau=2e-3)},
    }


def _model(width: int, **product: Any) -> Any:
    from flax import linen

    layers = [x for _ in range(LAYERS) for x in (linen.Dense(width, **product), linen.gelu)]
    return linen.Sequential(layers[:-1])


def _forward(model: Any, parameters: Any, x: Any) -> Any:
    return [model.apply(parameters, x)]


def _gradients(model: Any, parameters: Any, x: Any) -> Any:
    import jax

    return jax.tree.leaves(jax.grad(lambda p: (model.apply(p, x) ** 2).mean())(parameters))


class _Arrays(list[Any]):
    def block_until_ready(self) -> None:
        for x in self:
            x.block_until_ready()


def _candidates(step: Callable[..., Any], width: int, rows: int) -> dict[str, Candidate]:
    import jax

    def flattened(arrays: list[Any]) -> torch.Tensor:
        return torch.cat([torch.from_dlpack(x).flatten() for x in arrays])

    x = jax.random.normal(jax.random.key(0), (rows, width))
    inputs = _model(width).init(jax.random.key(1), x[:1]), x
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: x.astype("float64"), inputs)
        exact = flattened(jax.jit(functools.partial(step, _model(width)))(*wide))

    def check(result: list[Any]) -> float:
        if not (error := float((flattened(result) - exact).norm() / exact.norm())) < MOST_ERROR:
            raise AssertionError(f"the MLP errs by {error}")
        return error

    def candidate(product: dict[str, Any]) -> Candidate:
        compiled = jax.jit(functools.partial(step, _model(width, **product)))
        return Candidate(lambda: _Arrays(compiled(*inputs)), check, "precision" in product)

    return {name: candidate(product) for name, product in _products().items()}


def speed() -> Iterator[Row]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not importlib.util.find_spec("flax") or __import__("jax").default_backend() != "gpu":
        yield {"not measured": "this needs flax, and JAX with CUDA"}
        return
    for name, step in ("forward", _forward), ("forward and backward", _gradients):
        timings = race(_candidates(step, WIDTH, ROWS))
        for ours, peer, least in _TARGETS:
            ratio = timings[peer].seconds / timings[ours].seconds
            yield {
                "pass": name,
                "plan": ours,
                "ms": timings[ours].seconds * 1e3,
                "error": timings[ours].error,
                "peer": peer,
                "peer ms": timings[peer].seconds * 1e3,
                "peer error": timings[peer].error,
                "ratio": ratio,
                "at least": least,
                "met": ratio >= least,
            }
