"""Products of arrays on several devices. K is gathered, or its sum would escape the score."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .axes import Axes, Names


def varying_alike(a: jax.Array, b: jax.Array) -> list[jax.Array]:
    """Make both vary over the same shard_map axes, so a replicated one's gradient is summed."""
    in_a, in_b = (jax.typeof(x).manual_axis_type.varying for x in (a, b))
    lacking = (a, in_b - in_a), (b, in_a - in_b)
    return [jax.lax.pcast(x, tuple(names), to="varying") if names else x for x, names in lacking]


def of_result(a: Any, b: Any, axes: Axes) -> NamedSharding:
    """The result's sharding. Where the operands use one mesh axis differently, A's use wins."""
    parts, taken = dict[int, Any](), set[str]()
    for x, names in (a, axes.a), (b, axes.b):
        for name, part in zip(names, x.sharding.spec, strict=True):
            used = set(part if isinstance(part, tuple) else [part])
            if part and name in axes.out and name not in parts and not used & taken:
                parts[name] = part
                taken |= used
    mesh = b.sharding.mesh if a.sharding.mesh.empty else a.sharding.mesh
    return NamedSharding(mesh, PartitionSpec(*map(parts.get, axes.out)))


def like(x: jax.Array, wanted: Any) -> jax.Array:
    same = jax.typeof(x).sharding.spec == wanted.sharding.spec
    return x if same else jax.sharding.reshard(x, wanted.sharding)


def per_device(local: Callable[..., jax.Array], operands: Any, axes: Axes) -> jax.Array:
    """Along a mesh's explicit axes, each device computes its own part of the result."""
    result = of_result(jax.typeof(operands[0]), jax.typeof(operands[1]), axes)
    mesh, spec = result.mesh, result.spec

    def spec_of(names: Names) -> PartitionSpec:
        return PartitionSpec(*map(dict(zip(axes.out, spec, strict=True)).get, names))

    specs = (spec_of(axes.a), spec_of(axes.b)) * (len(operands) // 2)
    parts = jax.sharding.reshard(operands, tuple(NamedSharding(mesh, x) for x in specs))
    names = frozenset(mesh.explicit_axes)
    return jax.shard_map(
        local, mesh=mesh, in_specs=specs, out_specs=spec, axis_names=names, check_vma=False
    )(*parts)
