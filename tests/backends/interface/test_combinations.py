"""Seeded mixes of batches, types, extreme scales, inf and NaN, in-place C and prepared weights."""

import numpy as np
import pytest
from helpers import TAU, Reference, dtype_of, engines_of

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("sm90-torch", "sm80-torch")]


def draw(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    m, n = (pick(1, 3, 17, 64, 127, 129, 200, 260) for _ in "mn")
    k = pick(1, 31, 33, 65, 96, 257, 513, 1100, 2500)
    batch_a, batch_b = pick(*[((), ())] * 3, ((2,), ()), ((), (3,)), ((2, 1), (2,)), ((2,), (2,)))
    if batch_a or batch_b:
        k = min(k, 513)

    def side(shape):  # rows of length K
        x, kind = rng.standard_normal(shape), pick(*range(9))
        if kind == 1:
            x *= rng.random(shape) < 0.02
        elif kind == 2:  # outliers that the sample misses, on both sides of what a guess fits
            x[..., :: pick(1, 5, 200), rng.integers(k)] *= pick(60, 300, 1e3, 1e7)
        elif kind == 3:
            x *= 10 ** rng.uniform(-9, 0, (*shape[:-1], 1))
        elif kind == 4:
            x *= 10 ** rng.uniform(-pick(2, 5, 9), 0, k)
        elif kind == 5:
            x[..., : pick(1, 128), :] = 0
        elif kind == 6:
            x = np.triu(x, pick(0, k // 2))
        elif kind == 7:
            x = rng.standard_cauchy(shape)
        return x / max(np.abs(x).max(), 1e-300)

    a, b = side((*batch_a, m, k)), side((*batch_b, n, k))
    types = pick(
        *[("float32",) * 2] * 5, ("float64",) * 2, ("float32", "float64"), ("bfloat16", "float32")
    )
    scales = [
        (1, 1, 1),
        (1, 1, -0.3),
        (3e38, 1e-30, 1),
        (1e-39, 1e30, 2),
        (1e17, 1e17, 1e-30),
        (1e-12, 1e-12, 1e30),
        (1e30, 1e-38, -1),
        (1, 1, 0),
        (1e-15, 1, 1e-10),
    ]
    if types[0] == "float64":
        scales += [(1e60, 1e-50, 1), (1e39, 1, 1e-100), (1e-36, 1e-36, 1e150)]
    scale_a, scale_b, alpha = pick(*scales)
    a, b = (a * scale_a).astype(dtype_of(types[0])), (b * scale_b).astype(dtype_of(types[1]))
    real, c, beta = "float64" if "float64" in types else "float32", None, pick(1.0, -1.0, 0.37)
    product = alpha * (a.astype(float) @ b.astype(float).swapaxes(-1, -2))
    kind = pick("none", "none", "residual", "row", "huge", "tiny")
    if kind == "residual":
        c = -product / beta * (1 + pick(0, 1e-4, 0.1) * rng.standard_normal(product.shape))
    elif kind != "none":
        size = {"row": np.abs(product).max(), "huge": 1e37, "tiny": 1e-30}[kind]
        c = size * rng.uniform(-1, 1, n if kind == "row" else product.shape)
    c = None if c is None else c.astype(real)
    if rng.random() < 0.2 and alpha:
        x = pick(a, b, a if c is None else c)
        x.flat[rng.integers(x.size)] = pick(np.inf, -np.inf, np.nan)
    a = pick(a, np.ascontiguousarray(a.swapaxes(-1, -2)).swapaxes(-1, -2))
    b = pick(b.swapaxes(-1, -2), np.ascontiguousarray(b.swapaxes(-1, -2)))
    tau, atol = pick(TAU, TAU, 0.1, 1e-4, 1e-6, 0), pick(0, 0, 1e-4) * float(np.abs(product).mean())
    in_place = c is not None and c.shape == product.shape and pick(False, True)
    how = {"tau": tau, "atol": atol, "recovery": pick("auto", "auto", "fp32", "fp64")}
    return a, b, c, alpha, beta, how, in_place, pick(False, True), pick("scored", "scored", "auto")


@pytest.mark.parametrize("start", [0, 150])
@pytest.mark.parametrize("place", ["numpy-host", *ON_GPU], indirect=True)
@pytest.mark.release_for(place=["numpy-host"], start=[150])
def test_drawn_combinations(place, force, start):
    failures, engines = [], set()
    for seed in range(start, start + 150):
        with np.errstate(all="ignore"):
            a, b, c, alpha, beta, how, in_place, prepare, route = draw(seed)
        force(route=route)
        reference, plan, results = Reference(a, b, c, alpha, beta), place.plan(**how), []
        for weights in (False, True) if prepare else (False,):
            x, y, *z = place.put(a, b, *(() if c is None else (c.copy(),)))
            more = dict(beta=beta, out=z[0] if in_place else None) if z else {}
            d, report = plan.run_with_report(
                x, plan.prepare(y) if weights else y, *z, alpha=alpha, **more
            )
            results.append(place.get(d))
            engines |= engines_of(report)
            try:
                reference.check(results[-1], report, how["tau"], how["atol"])
                if weights and route == "scored":
                    assert np.array_equal(*results, equal_nan=True), "prepared bits differ"
            except AssertionError as error:
                failures.append(f"seed {seed}, {how}, prepared={weights}: {error}")
    assert not failures, "\n".join(failures)
    assert engines >= {"fp16", "split", "bf16", "fp32", "fp64", "short"}
