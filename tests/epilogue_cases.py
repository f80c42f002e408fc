"""Epilogues with independent references, and products that reach every engine.

On a GPU each distinct (epilogue, out_dtype, real type) costs three builds. So there are few
epilogues here, each does many things, and the tests share them.
"""

from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import erf, expit, ndtr

from tsr_cutlass import Plan, epilogues

TILE = 128
M, N, K = 301, 275, 200  # the last tiles, strips of 16 rows and steps of 32 columns are partial


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def gaussian(k=K, dtype=np.float32):
    """The product's entries are about 1, where activations bend."""
    return normal(M, k, dtype=dtype) / k**0.5, normal(k, N, dtype=dtype)


def mixed(dtype=np.float32):
    """Tile (1, 1) cancels 100-fold, and the partial panels have too wide a range along k."""
    a, b = gaussian(dtype=dtype)
    middle, last, scale = slice(TILE, 2 * TILE), slice(2 * TILE, None), np.logspace(-12, 12, 40)
    a[middle, 80:160], b[80:160, middle] = a[middle, :80], -0.99 * b[:80, middle]
    a[: 2 * TILE, 160:] = b[160:, : 2 * TILE] = 0
    a[last, 160:] *= scale
    b[160:, last] /= scale[:, None]
    return a, b


def wide(dtype=np.float32):
    """Every panel has too wide a range along k."""
    (a, b), scale = gaussian(dtype=dtype), np.logspace(-12, 12, K, dtype=dtype)
    return a * scale, b / scale[:, None]


def shallow(dtype=np.float32):
    return gaussian(24, dtype)


class Route(NamedTuple):
    """A product and a plan's settings, and exactly the engines that they lead to."""

    product: object
    settings: dict
    engines: set


ROUTES = {
    "fp16": Route(gaussian, {"tau": 1e-2}, {"fp16"}),
    "unscored": Route(gaussian, {"tau": np.inf}, {"fp16"}),
    "split": Route(gaussian, {"tau": 1e-5}, {"split"}),
    "split_alone": Route(gaussian, {"tau": 0}, {"split"}),
    "bf16": Route(wide, {"tau": 1e-2}, {"bf16"}),
    "bf16_alone": Route(wide, {"tau": 0}, {"bf16"}),
    "fp32": Route(gaussian, {"tau": 1e-5, "recovery": "fp32"}, {"fp32"}),
    "fp32_alone": Route(gaussian, {"tau": 0, "recovery": "fp32"}, {"fp32"}),
    "fp64": Route(gaussian, {"tau": 1e-9, "recovery": "fp64"}, {"fp64"}),
    "fp64_alone": Route(gaussian, {"tau": 0, "recovery": "fp64"}, {"fp64"}),
    "short": Route(shallow, {"tau": 2e-3}, {"short"}),
    "mixed": Route(mixed, {"tau": 1e-2}, {"fp16", "split", "bf16"}),
    "mixed_fp64": Route(mixed, {"tau": 1e-2, "recovery": "fp64"}, {"fp16", "split", "fp64"}),
}
MIXED = ROUTES["mixed"]


def routes(*names):
    """Runs a test on the named routes, or on all of them."""
    names = names or tuple(ROUTES)
    return pytest.mark.parametrize("route", [ROUTES[name] for name in names], ids=names)


def run(route, backend, epilogue=None, *, arrays=None, out_dtype=None, **arguments):
    """The result, once the report shows that the route's engines made it."""
    plan = Plan(**route.settings, epilogue=epilogue, out_dtype=out_dtype, backend=backend)
    result, report = plan.run_with_report(*(arrays or route.product()), **arguments)
    assert set(report.engine.flat) == route.engines
    return result


def unfused(route, backend, **arguments):
    """alpha*A*B + beta*C from a plan with no epilogue, widened for a reference to work on."""
    return run(route, backend, **arguments).astype(np.float64)


def per_tile(reduce, x):
    for axis in -2, -1:
        x = reduce.reduceat(x, np.arange(0, x.shape[axis], TILE), axis)
    return x


def tile_norms(x):
    return np.sqrt(per_tile(np.add, np.square(np.atleast_2d(x), dtype=np.float64)))


def assert_tiles_close(actual, expected, tolerance=1e-5, what="the result"):
    assert actual.shape == expected.shape
    error, norm = tile_norms(actual.astype(np.float64) - expected), tile_norms(expected)
    assert np.isfinite(norm).all()
    assert (error <= tolerance * norm).all(), f"{what} has tile errors\n{error}\nand norms\n{norm}"


def reduced(reduce, x, per):
    x = x.astype(np.float64)
    return per_tile(reduce, x) if per == "tile" else reduce.reduce(x, -1 if per == "row" else -2)


def assert_reductions(extras, values):
    """Each extra output named like "sum_row" is that reduction of `values`."""
    names = [name.split("_") for name in extras if name.startswith(("sum_", "max_"))]
    assert names
    for kind, per in names:
        actual = extras[f"{kind}_{per}"]
        expected = reduced(np.add if kind == "sum" else np.maximum, values, per)
        assert (actual.shape, actual.dtype) == (expected.shape, values.dtype)
        if kind == "max":
            np.testing.assert_array_equal(actual, expected)
        else:  # a GPU rounds some 20 times within a step, and adds the steps in FP64
            slack = 16 * np.finfo(values.dtype).eps * reduced(np.add, np.abs(values), per)
            assert (np.abs(actual - expected) <= slack).all(), f"sum_{per}"


def gelu(x):
    return np.where(x == -np.inf, 0, x * ndtr(x))


# `layer` has as many operands and extra outputs as an epilogue may.
def layer(acc, scale, bias, gate, low, high, residual, mean, leak=0.25):
    pre = acc * scale + bias
    y = epilogues.clamp(epilogues.gelu(pre) * gate, low, high) + residual - mean + leak * acc
    return y, {
        "pre": pre,
        "sum_tile": epilogues.reduce_sum(y, per="tile"),
        "max_row": epilogues.reduce_max(y, per="row"),
        "sum_column": epilogues.reduce_sum(y, per="column"),
    }


def layer_operands(m=M, n=N, dtype=np.float32):
    return {
        "scale": 1.5,
        "bias": normal(n, dtype=dtype),
        "gate": normal(m, 1, dtype=dtype),
        "low": -1 - np.abs(normal(1, n, dtype=dtype)),
        "high": 2,
        "residual": normal(m, n, dtype=dtype),
        "mean": normal(m, 1, seed=1, dtype=dtype),
    }


def layer_reference(acc, leak=0.25, **operands):
    """The result and the pre-activation."""
    x = {name: np.asarray(value).astype(np.float64) for name, value in operands.items()}
    pre = acc * x["scale"] + x["bias"]
    y = np.minimum(np.maximum(gelu(pre) * x["gate"], x["low"]), x["high"])
    return y + x["residual"] - x["mean"] + leak * acc, pre


def assert_layer(result, acc, operands, tolerance=1e-5):
    (d, extras), (y, pre) = result, layer_reference(acc, **operands)
    assert list(extras) == ["pre", "sum_tile", "max_row", "sum_column"]
    assert_tiles_close(d, y, tolerance)
    assert_tiles_close(extras["pre"], pre, tolerance, "pre")
    assert_reductions(extras, d)


# `menu` computes every operation, and its operand `which` picks one through a C++ operation.
pick = epilogues.operation(
    "pick",
    """
    #include <cuda/std/type_traits>

    template <class T>
    __device__ T pick(T which, T number, T chosen, T otherwise) {
      static_assert(cuda::std::is_floating_point_v<T>);
      return which == number ? chosen : otherwise;
    }
    """,
    lambda which, number, chosen, otherwise: np.where(which == number, chosen, otherwise),
)

# name: (as traced, its reference). Those with a pole or a domain take y, which can avoid it.
OPERATIONS = {
    "subtract": (lambda x, y: x - y, np.subtract),
    "multiply": (lambda x, y: x * y, np.multiply),
    "divide": (lambda x, y: x / y, np.divide),
    "power": (lambda x, y: y**x, lambda x, y: np.power(y, x)),
    "square": (lambda x, y: x**2, lambda x, y: x * x),
    "negative": (lambda x, y: -x, lambda x, y: -x),
    "abs": (lambda x, y: epilogues.abs(x), lambda x, y: np.abs(x)),
    "minimum": (epilogues.minimum, np.minimum),
    "maximum": (epilogues.maximum, np.maximum),
    "clamp": (lambda x, y: epilogues.clamp(x, -0.1, 0.7), lambda x, y: np.clip(x, -0.1, 0.7)),
    "exp": (lambda x, y: epilogues.exp(x), lambda x, y: np.exp(x)),
    "log": (lambda x, y: epilogues.log(y), lambda x, y: np.log(y)),
    "sqrt": (lambda x, y: epilogues.sqrt(y), lambda x, y: np.sqrt(y)),
    "tanh": (lambda x, y: epilogues.tanh(x), lambda x, y: np.tanh(x)),
    "sigmoid": (lambda x, y: epilogues.sigmoid(x), lambda x, y: expit(x)),
    "sin": (lambda x, y: epilogues.sin(x), lambda x, y: np.sin(x)),
    "cos": (lambda x, y: epilogues.cos(x), lambda x, y: np.cos(x)),
    "log1p": (lambda x, y: epilogues.log1p(y), lambda x, y: np.log1p(y)),
    "expm1": (lambda x, y: epilogues.expm1(x), lambda x, y: np.expm1(x)),
    "sign": (lambda x, y: epilogues.sign(x), lambda x, y: np.sign(x)),
    "erf": (lambda x, y: epilogues.erf(x), lambda x, y: erf(x)),
    "add": (epilogues.bias, np.add),
    "relu": (epilogues.bias_relu, lambda x, y: np.maximum(x + y, 0)),
    "gelu": (epilogues.bias_gelu, lambda x, y: gelu(x + y)),
    "silu": (epilogues.bias_silu, lambda x, y: (x + y) * expit(x + y)),
}


def menu(acc, y, which):
    result = acc
    for number, (operation, _) in enumerate(OPERATIONS.values()):
        result = pick(which, number, operation(acc, y), result)
    return result


def which(name):
    return list(OPERATIONS).index(name)


# `placed` has a visitor node with two inputs, which keeps state through every callback.
def _ramp(x, slope):
    rows, columns = np.indices(x.shape[-2:])
    batch = np.arange(np.prod(x.shape[:-2], dtype=int)).reshape(*x.shape[:-2], 1, 1)
    return x + slope * (rows - 2 * columns + 50 * batch)


ramp = epilogues.visitor(
    "Ramp",
    """
    struct Ramp : tsr::Callbacks {
      using Callbacks::Callbacks;
      int corner, offset, steps_done;

      __device__ void begin() { corner = strip.row + 50 * strip.batch, steps_done = 0; }
      __device__ void begin_loop(int, int) { offset = corner - 2 * strip.column(steps_done); }
      __device__ void end_loop(int, int) { ++steps_done; }

      template <class Accumulators>
      __device__ tsr::Fragment visit(Accumulators const&, int, int, int step, tsr::Fragment x,
                                     tsr::Fragment const& slope) {
        strip.for_each_row(step, [&](int i) { x[i] += slope[i] * (offset + i); });
        return x;
      }
    };
    """,
    _ramp,
)


def placed(acc, slope, offset=0.0):
    y = ramp(acc, slope) + offset
    return y, {
        "max_tile": epilogues.reduce_max(y, per="tile"),
        "sum_row": epilogues.reduce_sum(y, per="row"),
        "max_column": epilogues.reduce_max(y, per="column"),
    }
