"""Drives the kernels of solves, attention, convolution and search, for compute-sanitizer.

Run it with PYTORCH_NO_CUDA_MEMORY_CACHING=1, so that a stray access cannot hide inside a pool.
"""

import functools
import itertools
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

import tsr_cutlass.torch
from tsr_cutlass import Index, nearest
from tsr_cutlass._convolution import costs, loading
from tsr_cutlass._runtime import driver
from tsr_cutlass._runtime.eviction import RandomCache
from tsr_cutlass._torch import convolution


def check(function, *inputs):
    """The result and its gradients, against the CPU's in float64."""

    def outcome(device, dtype):
        own = [x.to(device, dtype).requires_grad_() for x in inputs]
        result = function(*own)
        return [x.cpu() for x in (result, *torch.autograd.grad(result, own, result.detach()))]

    with tsr_cutlass.torch.enable(hand_back=False) as enabled:
        found = outcome("cuda", torch.float32)
    assert enabled.summary().share_taken > 0.99
    for x, exact in zip(found, outcome("cpu", torch.float64), strict=True):
        assert (x - exact).norm() <= 1e-4 * exact.norm()


def solves():
    for upper, left in itertools.product([False, True], repeat=2):
        solve = functools.partial(torch.linalg.solve_triangular, upper=upper, left=left)
        b = torch.randn(300, 45)
        check(solve, 30 * torch.eye(300) + torch.randn(300, 300), b if left else b.T)


def attention():
    sdpa = functional.scaled_dot_product_attention
    for width, is_causal in (24, True), (72, False):
        q, k, v = (torch.randn(1, 2, n, width) for n in (150, 201, 201))
        v[:, 1] *= torch.logspace(-12, 0, width)  # so that one head takes BF16
        check(functools.partial(sdpa, is_causal=is_causal), 3 * q, k, v)
        check(sdpa, q, k, v, torch.randn(150, 201))
        own = [x.cuda().requires_grad_() for x in (q, k, v)]
        with tsr_cutlass.torch.enable(hand_back=False):
            assert torch.autograd.grad(sdpa(*own, dropout_p=0.5).sum(), own)[0].isfinite().all()


def convolutions():
    choices = loading.choices
    for way, made in zip(loading.Loading, (40, 130, 40, 130, 130), strict=True):
        taps, stride = (1, 1) if way is loading.Loading.POINTWISE else (3, 1 + (made > 64))
        x, w = torch.randn(2, 52, 18, 22), torch.randn(made, 52, taps, taps)
        x[0, ::2, :3] *= 1e-12  # so that some strips take the BF16 engine
        w[:9, 1::2] = 0
        if way is loading.Loading.MAPPED:
            x = x.contiguous(memory_format=torch.channels_last)

        def only(product, way=way):
            return [way] if way in choices(product) else choices(product)

        costs.choose.cache_clear()
        with (
            mock.patch.object(loading, "choices", only),
            mock.patch.object(convolution, "_known", RandomCache()),
        ):
            check(
                functools.partial(functional.conv2d, stride=stride, padding=taps // 2),
                x,
                w,
                w[:, 0, 0, 0],
            )


def searches(backend):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((3001, 20), np.float32)
    points[1500:] = points[0]  # so that some queries need recovery
    queries = points[1490:1527]
    for k, metric in (1, "euclidean"), (40, "cosine"), (3, "inner_product"):
        found = nearest(queries, points, k, metric, backend=backend)
        assert np.array_equal(found[1], nearest(queries, points, k, metric, backend="numpy")[1])
    assert (
        Index(points[:, 1:].astype(np.float16), backend=backend).search(queries[:3, 1:])[1][0, 0]
        == 1490
    )


def main():
    torch.manual_seed(0)
    solves()
    searches("sm80")
    if driver.gpu(0).capability == 90:
        searches("sm90"), attention(), convolutions()
    print("every operation ran")


if __name__ == "__main__":
    main()
