"""The same values in other layouts, and a checked product of arrays in any framework."""

import numpy as np
from helpers import Reference


def run_placed(place, a, b, c=None, *, out=None, **settings):
    reference, plan = Reference(a, b, c), place.plan(**settings)
    given = {name: x for name, x in [("A", a), ("B", b), ("C", c), ("out", out)] if x is not None}
    placed = dict(zip(given, place.put(*given.values()), strict=True))
    d, report = plan.run_with_report(**placed)
    assert type(d) is type(placed["A"]) and d is placed.get("out", d)
    reference.check(place.get(d), report, plan.tau)
    return place.get(d), report


def embedded(x, steps=None, order=None, margin=0):
    """The values of x as a view, in a buffer whose other entries would spoil any sum.

    `order` lists the axes from the slowest to the fastest.
    """
    steps, order = steps or (1,) * x.ndim, order or tuple(range(x.ndim))
    sizes = [n * abs(step) + 2 * margin for n, step in zip(x.shape, steps, strict=True)]
    poison = 127 if x.dtype == np.int8 else np.nan
    view = np.full([sizes[axis] for axis in order], poison, x.dtype).transpose(np.argsort(order))
    view = view[tuple(slice(margin, size - margin) for size in sizes)]
    view = view[tuple(slice(None, None, step) for step in steps)]
    view[...] = x
    return view


VIEWS = {
    "transposed": {"order": (1, 0)},
    "sliced": {"margin": 4},
    "misaligned": {"margin": 1},
    "misaligned_transposed": {"order": (1, 0), "margin": 3},
    "strided_rows": {"steps": (2, 1)},
    "strided": {"steps": (2, 3)},
    "reversed_rows": {"steps": (-1, 1)},
    "reversed_columns": {"steps": (1, -1)},
    "reversed_transposed": {"steps": (-2, -1), "order": (1, 0), "margin": 1},
}


def laid_out(x, order, padding, offset):
    """The same values, by rows or by columns, in padded lines that start `offset` into memory."""
    if order == "F":
        return laid_out(x.mT, "C", padding, offset).mT
    *lines, length = x.shape
    memory = np.full(np.prod(lines) * (length + padding) + offset, 99, x.dtype)
    view = memory[offset:].reshape(*lines, -1)[..., :length]
    view[...] = x
    return view
