"""The primitive a₁·b₁ + a₂·b₂ + …, with its rules for types, derivatives and vmap.

It takes a sum so that a tangent, da·b + a·db, is one product whose cancellation is scored, and
can still be transposed. Its operands are a₁, b₁, a₂, b₂ and so on. All the a's have one type and
shape, and so have the b's.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from .._runtime import dtypes
from . import sharding
from .axes import Axes
from .callbacks import Settings

PRODUCT = Primitive("tsr_cutlass_product")


def product(a: jax.Array, b: jax.Array, axes: Axes, settings: Settings) -> jax.Array:
    return PRODUCT.bind(*sharding.varying_alike(a, b), axes=axes, settings=settings)


def result_type(a: Any, b: Any) -> Any:
    wide = (x.dtype for x in (a, b) if x.dtype.name not in dtypes.NARROW)
    return np.result_type(np.float32, *wide)  # JAX's own promotion may be set to "strict"


def _abstract(a: Any, b: Any, *_: Any, axes: Axes, settings: Settings) -> Any:
    sizes = axes.sizes(a.shape, b.shape)
    shape = tuple(sizes[x] for x in axes.out)
    return a.update(shape, result_type(a, b), False, sharding=sharding.of_result(a, b, axes))


def _pairs(operands: Sequence[Any]) -> list[tuple[Any, Any]]:
    return list(zip(operands[::2], operands[1::2], strict=True))


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, axes: Axes, settings: Settings
) -> tuple[Any, Any]:
    result, terms = PRODUCT.bind(*primals, axes=axes, settings=settings), list[Any]()
    for (a, b), (da, db) in zip(_pairs(primals), _pairs(tangents), strict=True):
        if type(da) is not ad.Zero:
            terms += da, b
        if type(db) is not ad.Zero:
            terms += a, db
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, PRODUCT.bind(*terms, axes=axes, settings=settings.of_derivatives())


def _jet(
    primals: Sequence[Any], series: Sequence[Any], *, axes: Axes, settings: Settings
) -> tuple[Any, list[Any]]:
    """Each Taylor coefficient, the sum of aᵢ·bⱼ over i + j = order, is one product."""
    expansions = [
        [x, *(sharding.like(jnp.asarray(term, x.dtype), jax.typeof(x)) for term in terms)]
        for x, terms in zip(primals, series, strict=True)
    ]

    def coefficient(order: int) -> Any:
        pairs = ((a[i], b[order - i]) for a, b in _pairs(expansions) for i in range(order + 1))
        own = settings.of_derivatives() if order else settings
        return PRODUCT.bind(*itertools.chain(*pairs), axes=axes, settings=own)

    result, *terms = map(coefficient, range(len(expansions[0])))
    return result, terms


def _transpose(g: Any, *operands: Any, axes: Axes, settings: Settings) -> list[Any]:
    """An axis along which an operand was broadcast joins K, so that its sum is scored too."""

    def cotangent(x: Any, other: Any, axes: Axes) -> Any:
        if not ad.is_undefined_primal(x) or type(g) is ad.Zero:
            return None
        found = product(g, other, axes, settings.of_derivatives())
        found = found if jnp.issubdtype(x.aval.dtype, jnp.complexfloating) else found.real
        return sharding.like(found.astype(x.aval.dtype), x.aval)

    cotangents = []
    for a, b in _pairs(operands):
        cotangents.append(cotangent(a, b, Axes(axes.out, axes.b, axes.a)))
        cotangents.append(cotangent(b, a, Axes(axes.out, axes.a, axes.b)))
    return cotangents


def _batch(
    operands: Sequence[Any], dims: Sequence[int | None], *, axes: Axes, settings: Settings
) -> tuple[Any, int]:
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    new, operands, names = max(axes.a + axes.b, default=-1) + 1, list(operands), [axes.a, axes.b]
    for side in 0, 1:
        if mapped := [dim for dim in dims[side::2] if dim is not None]:
            at = mapped[0]
            names[side] = (*names[side][:at], new, *names[side][at:])
            for i in range(side, len(operands), 2):
                operands[i] = _mapped_at(operands[i], dims[i], at, size)
    axes = Axes(names[0], names[1], (new, *axes.out))
    return PRODUCT.bind(*operands, axes=axes, settings=settings), 0


def _mapped_at(x: jax.Array, dim: int | None, at: int, size: int) -> jax.Array:
    if dim is None:
        x, dim = jax.lax.broadcast(x, (size,)), 0
    return jnp.moveaxis(x, dim, at)


PRODUCT.def_impl(functools.partial(xla.apply_primitive, PRODUCT))
PRODUCT.def_abstract_eval(_abstract)
ad.primitive_jvps[PRODUCT] = _jvp
ad.primitive_transposes[PRODUCT] = _transpose
jet.jet_rules[PRODUCT] = cast(Any, _jet)  # JAX leaves that table without a type
batching.primitive_batchers[PRODUCT] = _batch
