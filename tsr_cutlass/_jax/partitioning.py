"""Products along automatic axes, whose shardings XLA chooses only while it compiles."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.extend.sharding import GSPMDSharding
from jax.interpreters import mlir
from jaxlib.xla_client import HloSharding, OpSharding

from .._runtime.layout import Shape
from .axes import Axes, Names

Local = Callable[..., jax.Array]

# One device's part of a product. It exists to run `lower`, its parameter, as its lowering rule.
_PART = Primitive("tsr_cutlass_part")
_PART.def_abstract_eval(lambda *_, result, lower: result)
mlir.register_lowering(_PART, lambda ctx, *x, result, lower: lower(ctx, *x), cacheable=False)


def lower(local: Local, axes: Axes, ctx: Any, *values: Any) -> Any:
    """Lower `local`, a product on one device, so that each device runs it on its own part."""
    module, context = ctx.module_context, ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # inside shard_map
        count = math.prod(n for x, n in context.mesh.shape.items() if x not in context.manual_axes)
    else:
        count = context.num_devices
    is_empty = not all(x.size for x in ctx.avals_in)  # then it has no callback
    # Only Shardy reads a sharding rule. JAX plans to drop the option of turning it off.
    if count == 1 or is_empty or not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return _lower_in(module, local, ctx, *values)

    terms = [axes.a, axes.b] * (len(values) // 2)
    product = custom_partitioning(lambda *x: local(*x))
    product.def_partition(
        functools.partial(_partition, _with_callback_in(module, local), terms, axes.out),
        decode_shardings=False,  # there may be no mesh, or none that can express XLA's choice
        sharding_rule=f"{', '.join(map(_factors, terms))} -> {_factors(axes.out)}",
        need_replication_factors=tuple(_factors((x,)) for x in axes.a if x not in axes.out),
    )
    # custom_partitioning only counts the devices. Asking JAX for the real ones would make it refuse
    # every function that uses two meshes.
    counted = mlir.ShardingContext(count, (jax.devices()[0],) * count)
    return _lower_in(module.replace(axis_context=counted), product, ctx, *values)


def _lower_in(module: Any, function: Local, ctx: Any, *values: Any) -> Any:
    return mlir.lower_fun(function, False)(ctx.replace(module_context=module), *values)


def _factors(names: Names) -> str:
    return " ".join(f"axis{x}" for x in names)


def _with_callback_in(module: Any, local: Local) -> Local:
    """`local` for the partitioner, which lowers it in a module of its own and drops its callback.

    XLA finds a callback by its index in the program's list, which is closed by then. So reserve
    the next index now, and lower `local` behind a list of that length. XLA partitions each call
    of a function by itself, so one index may serve several shapes of the result.
    """
    index, made = len(module.host_callbacks), dict[Shape, Any]()
    module.add_host_callback(lambda xla, a, b, out, *rest: made[out.shape](xla, a, b, out, *rest))

    def rule(ctx: Any, *values: Any) -> Any:
        own = ctx.module_context.replace(host_callbacks=[None] * index)
        results = _lower_in(own, local, ctx, *values)
        made[ctx.avals_out[0].shape] = own.host_callbacks[-1]
        return results

    return lambda *x: _PART.bind(*x, result=jax.make_jaxpr(local)(*x).out_avals[0], lower=rule)


def _partition(
    local: Local, terms: list[Names], out: Names, mesh: Any, _: Any, result: Any
) -> tuple[Any, ...]:
    """The operands follow the result, which has no K. So K is gathered."""
    hlo = result.sharding._to_xla_hlo_sharding(result.ndim)
    if hlo.is_replicated():
        return mesh, local, result.sharding, (result.sharding,) * len(terms)
    devices = np.reshape(hlo.tile_assignment_devices(), hlo.tile_assignment_dimensions())
    # XLA would pad an uneven shard with arbitrary values, which would count in its tiles' norms.
    divided = {x: i for i, x in enumerate(out) if result.shape[i] % devices.shape[i] == 0}

    def sharding_of(names: Names) -> GSPMDSharding:
        kept = [divided[x] for x in names if x in divided]
        parts = [devices.shape[divided[x]] if x in divided else 1 for x in names]
        tiles = np.moveaxis(devices, kept, range(len(kept))).reshape(*parts, -1).copy()
        own = HloSharding.subgroup_with_device_ordering(tiles, [OpSharding.Type.REPLICATED])
        return GSPMDSharding(result.sharding._device_assignment, own)

    return mesh, local, sharding_of(out), tuple(map(sharding_of, terms))
