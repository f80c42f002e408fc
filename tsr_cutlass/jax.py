"""JAX products that work under jit, grad, vmap and shard_map."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from ._gemm.options import tolerance
from ._gemm.problem import analyse
from ._jax import axes, lowering, primitive
from ._jax.callbacks import Settings
from ._runtime import dtypes
from ._runtime.layout import Layout

__all__ = ["dot_general", "matmul"]

lowering.register()


def matmul(
    A: ArrayLike,
    B: ArrayLike,
    tau: float = 0.0,
    *,
    atol: float = 0.0,
    recovery: str = "auto",
    backend: str = "auto",
) -> jax.Array:
    """`jax.numpy.matmul` to the tolerance `tau`, which its gradients and tangents keep too.

    The options are those of `Plan`. Narrow inputs give float32. When B has no batch, A's leading
    dimensions are flattened into rows, and the tiles are those of that one matrix.
    """
    settings = _settings(tau, atol, recovery, backend)
    a, b = _array("A", A), _array("B", B)
    layouts = {name: Layout.dense(x.shape, x.dtype.name) for name, x in (("A", a), ("B", b))}
    analyse(layouts, None)  # for its errors
    named, unused_in_a, unused_in_b = axes.of_matmul(a.shape, b.shape)
    return primitive.product(a.squeeze(unused_in_a), b.squeeze(unused_in_b), named, settings)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    tau: float = 0.0,
    atol: float = 0.0,
    recovery: str = "auto",
    backend: str = "auto",
) -> jax.Array:
    """`jax.lax.dot_general`, with its shapes and types, to the tolerance `tau`.

    A `precision` of HIGHEST, or one that names a dot algorithm, overrides `tau` and `atol` with 0.
    Bind the settings with `functools.partial`, and give it to a flax layer as `dot_general=`.
    A product whose result is not floating-point is left to JAX, which computes it exactly.
    """
    settings = _settings(tau, atol, recovery, backend)
    a, b = _array("lhs", lhs), _array("rhs", rhs)
    # JAX checks the call. The types have no sharding, since K is gathered whatever theirs is.
    traced, own = jax.make_jaxpr(
        lambda a, b: jax.lax.dot_general(
            a, b, dimension_numbers, precision, preferred_element_type
        ),
        return_shape=True,
    )(*(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in (a, b)))
    if not jnp.issubdtype(own.dtype, jnp.inexact):
        return jax.lax.dot_general(
            a, b, dimension_numbers, precision, preferred_element_type, out_sharding=out_sharding
        )
    if precision is not None:  # tracing has canonicalised it
        settings = _honouring(traced.eqns[-1].params["precision"], settings)
    a, b = _readable(a, own.dtype), _readable(b, own.dtype)
    named = axes.of_dot_general(a.ndim, b.ndim, dimension_numbers)
    result = primitive.product(a, b, named, settings).astype(own.dtype)
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


def _settings(tau: float, atol: float, recovery: str, backend: str) -> Settings:
    for name, value in ("tau", tau), ("atol", atol):
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{name} is being traced by JAX, but must be known when compiling: close over it, "
                "or list it in jit's static_argnames"
            )
    settings = Settings(tolerance("tau", tau), tolerance("atol", atol), recovery, backend)
    settings.plan()  # which checks the rest
    return settings


def _honouring(precision: Any, settings: Settings) -> Settings:
    """`precision` is a pair of `Precision`s, a dot algorithm or its preset."""
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        if precision is jax.lax.DotAlgorithmPreset.DEFAULT:
            return settings
        if precision.accumulation_type == jnp.float64:
            settings = settings._replace(recovery="fp64")
    elif jax.lax.Precision.HIGHEST not in precision:
        return settings
    return settings._replace(tau=0.0, atol=0.0)


def _array(name: str, x: Any) -> jax.Array:
    if not (hasattr(x, "__jax_array__") or hasattr(x, "__array__") or jnp.isscalar(x)):
        raise TypeError(
            f"{name} must be a JAX or NumPy array, not {type(x).__name__}: convert it with "
            "jax.numpy.asarray"
        )
    return jnp.asarray(x)


def _readable(x: jax.Array, result: Any) -> jax.Array:
    """Convert x to a type that the library reads, and to double precision if the result is."""
    if x.dtype.name in dtypes.IN_PRODUCTS and jnp.finfo(result).bits <= 32:
        return x
    is_complex = jnp.issubdtype(x.dtype, jnp.complexfloating)
    real = "float64" if jnp.finfo(result).bits > 32 else "float32"
    return x.astype(dtypes.COMPLEX_OF[real] if is_complex else real)
