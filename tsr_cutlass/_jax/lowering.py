"""Lowers the primitive to a callback on a batched GEMM, which reads in place where it can."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from .._runtime.layout import Layout
from . import callbacks, partitioning, sharding
from .axes import Axes, Names, Sizes, gemm_groups, is_in_place, layout
from .callbacks import Settings
from .primitive import PRODUCT, result_type


def register() -> None:
    for platform, multiply in ("cpu", callbacks.on_cpu), ("cuda", callbacks.on_gpu):
        # The rule looks for transposes among its operands' producers, so it cannot be cached.
        rule = functools.partial(_lower, multiply)
        mlir.register_lowering(PRODUCT, rule, platform, cacheable=False)


def _lower(multiply: callbacks.Multiply, ctx: Any, *values: Any, axes: Axes, **rest: Any) -> Any:
    if len(values) == 2:
        a, b = map(_untransposed, values, ctx.avals_in, axes)
        values, types, (in_a, in_b) = zip(a, b, strict=True)
        ctx, axes = ctx.replace(avals_in=types), Axes(in_a, in_b, axes.out)
    if not ctx.avals_out[0].sharding.mesh.explicit_axes:
        local = functools.partial(_local, multiply, axes, **rest)
        return partitioning.lower(local, axes, ctx, *values)
    part = functools.partial(PRODUCT.bind, axes=axes, **rest)  # which any automatic axes divide
    whole = mlir.lower_fun(lambda *x: sharding.per_device(part, x, axes), multiple_results=False)
    return whole(ctx, *values)


def _untransposed(value: Any, aval: Any, names: Names) -> tuple[Any, Any, Names]:
    """XLA would copy `w.T` for a callback. So take `w`, and name its axes in their own order."""
    while getattr(value.owner, "name", None) == "stablehlo.transpose":
        order = list(value.owner.attributes["permutation"])
        shape, spec, names = (
            tuple(x[order.index(i)] for i in range(len(order)))
            for x in (aval.shape, tuple(aval.sharding.spec), names)
        )
        aval = aval.update(shape, sharding=aval.sharding.update(spec=jax.P(*spec)))
        value = value.owner.operands[0]
    return value, aval, names


def _local(
    multiply: callbacks.Multiply, axes: Axes, *operands: jax.Array, settings: Settings
) -> jax.Array:
    """The whole product, on one device."""
    sizes, dtype = axes.sizes(operands[0].shape, operands[1].shape), result_type(*operands[:2])
    shape = tuple(sizes[x] for x in axes.out)
    if 0 in sizes.values():
        return jnp.zeros(shape, dtype)
    axes = Axes(*(tuple(x for x in names if sizes[x] > 1) for names in axes))
    lefts, rights = [x.squeeze() for x in operands[::2]], [x.squeeze() for x in operands[1::2]]
    if set(axes.out) - set(axes.a) and axes.out[-1] not in axes.b:  # B gives the result's rows
        axes, lefts, rights = Axes(axes.b, axes.a, axes.out), rights, lefts

    batch, rows, columns, contracted = gemm_groups(axes)
    a, layout_a = _operand(lefts, axes.a, sizes, batch, rows, contracted)
    b, layout_b = _operand(rights, axes.b, sizes, batch, columns, contracted)
    names = batch + rows + columns
    out = layout(names, sizes, [*zip(batch), rows, columns], dtype.name)
    result = multiply(a, b, shape, (layout_a, layout_b.transposed(), out), settings)
    result = result.reshape([sizes[x] for x in names])
    return result.transpose([names.index(x) for x in axes.out]).reshape(shape)


def _operand(
    terms: Sequence[jax.Array],
    names: Names,
    sizes: Sizes,
    batch: Names,
    free: Names,
    contracted: Names,
) -> tuple[jax.Array, Layout]:
    """One array, and its layout as (*batch, free, contracted). A sum's terms are joined along K."""
    x = terms[0]
    if len(terms) > 1 or not is_in_place(names, free, contracted):
        kept = tuple(name for name in batch + free if name in names)
        order = [names.index(name) for name in kept + contracted]
        shape = [*(sizes[name] for name in kept), math.prod(sizes[name] for name in contracted)]
        x = jnp.concatenate([term.transpose(order).reshape(shape) for term in terms], -1)
        joined = -1  # a name that no other axis has
        names, contracted, sizes = (*kept, joined), (joined,), {**sizes, joined: x.shape[-1]}
    return x, layout(names, sizes, [*zip(batch), free, contracted], x.dtype.name)
