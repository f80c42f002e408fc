"""NumPy models of what only a GPU's routes use: pilots, and fused conversion.

With them, the NumPy backend can follow any route that the planner chooses for a GPU.
"""

from unittest import mock

import numpy as np

from tsr_cutlass._gemm.recovery import bf16
from tsr_cutlass._gemm.reference import backend, cast, engines, first_pass, scoring
from tsr_cutlass._gemm.reference.tiles import per_tile
from tsr_cutlass._gemm.routes.fused_direct import FusedDirect, engine_codes
from tsr_cutlass._gemm.routes.scored import Scored
from tsr_cutlass._gemm.routes.split import Split

from . import fused_first_pass, fused_split, pilot

_PLAIN_ROUTE, _PLAIN_MULTIPLY = backend.follow, first_pass.multiply


def _fused_direct(route, gemm, context):
    count, depth = route.split_k
    slices = [slice(i * depth, (i + 1) * depth) for i in range(count)]
    long, short = (gemm.b, gemm.a) if route.transposed else (gemm.a, gemm.b)
    product, kept = fused_split.multiply(long, short, slices, context)
    if not kept.all():
        product = np.where(kept, product, engines.multiply(bf16.ENGINE, long, short))
    codes = engine_codes(per_tile(np.logical_or, ~kept))
    return backend.unscored(
        gemm, *((product.mT, codes.mT) if route.transposed else (product, codes))
    )


def _fused_first_pass(route, gemm, *rest):
    """The same stages, with other sums. If B is the long operand, it multiplies the transposes."""

    def sums(a, b):
        if route.fused.transposed:
            return scoring.Sums(*(x.mT for x in fused_first_pass.sums(gemm.b, b, a)))
        return fused_first_pass.sums(gemm.a, a, b)

    def multiply(a, b, order):
        if route.fused.transposed:
            return tuple(x.mT for x in _PLAIN_MULTIPLY(b, a, order))
        return _PLAIN_MULTIPLY(a, b, order)

    with (
        mock.patch.object(scoring, "sums", sums),
        mock.patch.object(first_pass, "multiply", multiply),
    ):
        return _PLAIN_ROUTE(route, gemm, *rest)


def _skips_first_pass(route, gemm, options):
    a, b = gemm[:2]  # a route with pilots has float32 operands
    casts = cast.cast(a, options.stochastic), cast.cast(b, options.stochastic)
    order = route.first_pass.summation
    return pilot.skips_first_pass(gemm, casts, scoring.not_finite(a, b), options, order)


def follow(route, gemm, options, problem, context):
    """Takes the place of `backend.follow`."""
    rest = options, problem, context
    if isinstance(route, FusedDirect):
        return _fused_direct(route, gemm, context)
    if isinstance(route, Scored) and route.fused:
        return _fused_first_pass(route, gemm, *rest)
    if isinstance(route, Scored) and route.piloted and _skips_first_pass(route, gemm, options):
        route = Split(route.engine_split_k, route.engines)
    return _PLAIN_ROUTE(route, gemm, *rest)
