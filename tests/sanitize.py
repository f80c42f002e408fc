"""Drives every kernel on shapes with partial tiles, for compute-sanitizer. See scripts/sanitize.

Host arrays give each operand, result and workspace an allocation of its own, so that a stray access
cannot hide inside a memory pool.
"""

import itertools
from unittest import mock

import numpy as np

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._gemm.cast import cast
from tsr_cutlass._gemm.routes import first_pass, query
from tsr_cutlass._runtime import driver
from tsr_cutlass.testing import assert_close

rng = np.random.default_rng(0)


def operands(m, n, k, dtype=np.float32):
    return (rng.standard_normal(shape).astype(dtype) for shape in ((m, k), (k, n)))


def check(a, b, c=None, *, tau=2e-3, prepare=False, **options):
    plan = Plan(tau, **options)
    d, report = plan.run_with_report(a, plan.prepare(b) if prepare else b, c)
    assert_close(d, a, b, c, tau=tau)
    return set(report.engine.flat)


def mixed(m, n, k):
    """The first panel of A cancels, the second has an inf, and the rest are ordinary."""
    a, b = operands(m, n, k)
    b[k // 2 : k // 2 * 2] = b[: k // 2]
    a[:128, k // 2 : k // 2 * 2], a[:128, k // 2 * 2 :] = -0.999 * a[:128, : k // 2], 0
    a[130, 3] = np.inf
    return a, b


def scored_paths(backend):
    for m, n, k in (300, 259, 583), (2100, 1930, 70):  # one wave of narrow blocks, then wide ones
        a, b = mixed(m, n, k)
        assert check(a, b, b[0], backend=backend) == {"fp16", "split", "bf16"}
    for m in 131, 2100, 4500:  # each width of the split engine
        assert check(*operands(m, 259, 70), tau=0, backend=backend) == {"split"}
    a, b = mixed(300, 259, 133)
    check(np.stack([a, a]), b, prepare=True, backend=backend)
    assert "fp64" in check(a, b, tau=1e-6, recovery="fp64", backend=backend)
    assert "fp16" in check(a.astype(float), b, backend=backend)
    Plan(2e-3, epilogue=epilogues.bias_gelu, backend=backend).run(a, b, bias=b[0])
    assert check(a, b, recovery="fp32", backend=backend) == {"fp16", "fp32"}
    for orders, k in itertools.product(itertools.product("CF", repeat=2), (133, 136)):
        a, b = operands(164, 292, k)
        a[:, ::2] *= (
            1e-12  # so that the underflow check must look, and fails the tiles that b then selects
        )
        b[1::2, :128] = 0
        a, b = map(np.asarray, (a, b), (None, None), orders)
        assert check(a, b, backend=backend) == {"fp16", "bf16"}
    a[5, 1] = b[1, 5] = 1e30  # the BF16 engine's sums overflow
    assert "bf16" in check(a, b, backend=backend)
    for x, tau in itertools.product(operands(300, 259, 140), (2e-3, 0)):
        check(x, x.T, tau=tau, backend=backend)


def split_paths(backend):
    """The split engine's cast, its underflow check, and the tiles that it rejects."""
    for orders, k in itertools.product(("CF", "FC"), (45, 133, 1101)):
        a, b = operands(164, 292, k)
        a[5, k // 2 + 3] = 1e4  # in a long row the sample misses it, so the row is split again
        a[128:, ::2] *= 1e-12
        b[1::2, :128] = 0
        a, b = map(np.asarray, (a, b), (None, None), orders)
        assert check(a, b, tau=0, backend=backend) == {"split", "bf16"}
    check(a, b, tau=0, prepare=True, backend=backend)
    check(*operands(131, 77, 133, np.float16), tau=0, backend=backend)
    a, b = operands(140, 259, 4500)  # in slices, with sums that must clear some entries
    a[:128], b[7, 258] = np.exp(4 * a[:128]), np.nan
    assert check(a, b, tau=0, backend=backend) == {"split", "bf16"}
    a, b = operands(128 * driver.gpu(0).sms + 5, 77, 2050)  # one follows a rejected tile
    a[:, ::2] *= 1e-12
    b[1::2] = 0
    assert check(a, b, tau=0, backend=backend) == {"bf16"}
    a, b = operands(len(a), 77, 300)
    a *= 1e-12
    a[:, -2:], b[-2], b[-1] = 1.1, 1, 0.5
    a[-1, -1], b[-1, -1] = -1.1, 1  # the last entry cancels, so a warp reads all of its terms
    assert check(a, b, tau=0, backend=backend) == {"split"}
    for m in 131, 4500:  # a selection, which goes to the BF16 engine's narrow blocks or wide ones
        a, b = operands(m, 259, 70)
        assert check(a, np.eye(70, 259, dtype=b.dtype), tau=0, backend=backend) == {"split", "bf16"}
        assert check(np.eye(70, dtype=a.dtype)[np.arange(m) % 70], b, tau=0, backend=backend) == {
            "bf16"
        }
    x = next(operands(2 * 1600, 1, 40)).reshape(2, 1600, 40)  # two bands of a triangle
    check(x, x.mT, tau=0, backend=backend)
    for cluster in None, 1:
        with mock.patch.object(cast, "cluster_for", return_value=cluster):
            a, b = mixed(300, 259, 583)
            a[260, 100] = 1e9  # its panel is cast again
            check(a, b, backend=backend)


def main():
    for shape in (131, 77, 5), (3, 259, 1030), (259, 3, 1030), (70, 70, 2000), (250, 250, 9000):
        assert check(*operands(*shape)) == {"short"}
    for m, n, k in (40, 3000, 1028), (2052, 60, 516), (400, 400, 400), (1500, 1400, 60):
        for orders in itertools.product("CF", repeat=2):  # each of the BF16 engine's blocks
            assert check(*map(np.asarray, operands(m, n, k), (None, None), orders)) == {"short"}
    check(*operands(16, 2048, 1024, np.float16))
    a, b = operands(16, 200, 300)
    check(np.stack([a] * 20), b)
    if driver.gpu(0).capability == 90:
        for m, n, k in (
            (256, 4100, 4096),
            (16500, 250, 1028),
        ):  # fused conversion, in slices and whole
            a, b = operands(m, n, k)
            a[7, 9] = np.inf
            assert check(a, b, tau=0) == {"short"}
            assert check(a, b) == {"fp16", "bf16"}
    for orders in itertools.product("CF", repeat=2):
        a, b = map(np.asarray, operands(131, 259, 301), (None, None), orders)
        assert check(a, b, tau=0, recovery="fp32") == {"fp32"}
    assert check(*operands(131, 77, 301, float), tau=0) == {"fp64"}
    check(*operands(131, 77, 45, np.complex64))
    check(*operands(131, 77, 45, np.float16))
    Plan(2e-3, epilogue=epilogues.abs_max, out_dtype="bfloat16").run(*operands(131, 77, 5))

    query.LARGE_SIDE = first_pass.PILOT_TILES = first_pass.PILOT_WORK = 1
    for backend in ("sm90", "sm80")[driver.gpu(0).capability != 90 :]:
        scored_paths(backend)
        split_paths(backend)
    print("every engine ran")


if __name__ == "__main__":
    main()
