"""The NumPy backend: carries out a route with the NumPy versions of its stages and engines."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..._arrays import host
from ..._runtime import dtypes
from ...epilogues._graph import Output
from ...epilogues._reductions import REDUCTIONS
from ...epilogues._types import evaluate
from .. import bound, recovery, routes, stacking
from ..backends.reports import make_report, mirrored
from ..backends.request import Outcome, Request
from ..bound import TILE
from ..options import Options
from ..problem import Problem
from ..recovery import ACCEPTED, Engine, Hazard, split
from ..routes.direct import Direct
from ..routes.scored import Scored
from ..routes.split import Split
from ..scoring import underflow_check
from . import cast, engines, first_pass, planner, scoring, underflow
from .tiles import panels, per_panel, per_run, pooled, spread, tile_entries, tile_norms


class Gemm(NamedTuple):
    """A real product, in the type of its arithmetic."""

    a: np.ndarray  # stacks of rows of length K
    b: np.ndarray
    c: np.ndarray | None  # beta*C, in FP64
    alpha: float

    @property
    def shape(self) -> tuple[int, ...]:
        batch = np.broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2])
        return (*batch, self.a.shape[-2], self.b.shape[-2])

    @property
    def k(self) -> int:
        return int(self.a.shape[-1])

    def linear(self, product: np.ndarray, where: tuple[object, ...] = (...,)) -> np.ndarray:
        scaled = self.alpha * product
        return (scaled if self.c is None else scaled + self.c[where]).astype(self.a.dtype)  # type: ignore[index]

    def with_c(self, size: np.ndarray, norm: np.ndarray) -> np.ndarray:
        """From the norm of |alpha|*|A|*|B| to a bound on that of |alpha|*|A|*|B| + |beta*C|."""
        return size if self.c is None else 2 * size + norm  # |beta*C| <= |D| + |alpha*P|


class Tiled(NamedTuple):
    """alpha*A*B + beta*C, and per tile how it was made."""

    d: np.ndarray
    scores: np.ndarray
    codes: np.ndarray  # of the engines
    size: np.ndarray  # a bound on the norm of |alpha|*|A|*|B|


def unscored(gemm: Gemm, product: np.ndarray, codes: np.ndarray | int) -> Tiled:
    """What a direct route makes of its product, and of its tiles' engines."""
    tiny = np.finfo(float).tiny  # so that underflow never looks like zero
    squares = (per_panel(np.add, np.square(x, dtype=float) + tiny * (x != 0)) for x in gemm[:2])
    size = abs(gemm.alpha) * scoring.magnitude(*squares)
    scores = np.full(size.shape, np.nan)
    return Tiled(gemm.linear(product), scores, np.full(size.shape, codes), size)


def _narrow(x: np.ndarray) -> np.ndarray:
    """As float32. A float64 that it cannot hold becomes NaN or inf, which leads to FP64."""
    if x.dtype == np.float32:
        return x
    return np.where((x != 0) & (np.abs(x) < 2.0**-126), np.nan, x).astype(np.float32)


def _recover(engine: Engine, tiles: np.ndarray, gemm: Gemm, d: np.ndarray) -> None:
    """Replace those tiles of d. Rows of tiles that are alike go together, so B is split once."""
    *batch, m, n = gemm.shape
    a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (gemm.a, gemm.b))
    for matrix in map(tuple, np.argwhere(tiles.any((-2, -1)))):
        own = tiles[matrix]
        for pattern in np.unique(own[own.any(-1)], axis=0):
            rows, columns = (own == pattern).all(-1).repeat(TILE)[:m], pattern.repeat(TILE)[:n]
            where = (*matrix, *np.ix_(rows, columns))
            d[where] = gemm.linear(
                engines.multiply(engine, a[matrix][rows], b[matrix][columns]), where
            )


def _first_pass(
    route: Scored,
    casts: tuple[cast.Cast, cast.Cast],
    gemm: Gemm,
    options: Options,
    problem: Problem,
) -> tuple[np.ndarray, ...]:
    """Its result, and per tile the score, whether it is accepted, and its least exact norm."""
    order = route.first_pass.summation
    product, checkpoints = first_pass.multiply(*casts, order)
    d = gemm.linear(product)
    stacks = stacking.for_scoring(problem, options) is not problem
    if stacks:
        x, v, w = (pooled(np.maximum, y, problem) for y in (casts[0].x, casts[0].v, casts[0].w))
        casts = casts[0]._replace(x=x, v=v, w=w), casts[1]
    tile = scoring.tile_stats(*casts, scoring.sums(*casts), d, checkpoints, gemm.alpha, order)
    scores, accepted = scoring.score(tile, gemm.alpha, options, float(np.finfo(problem.real).max))
    if stacks:
        scores = pooled(np.maximum, scores, problem)
        accepted = pooled(np.logical_and, accepted, problem)
    accepted = (accepted | options.accepts_all) & underflow_check.may_accept(options, order)
    return d, scores, accepted, np.maximum(tile.norm - tile.error, 0)


def _whole_pairs(codes: np.ndarray, fallbacks: np.ndarray) -> np.ndarray:
    """Two real tiles make a complex one, which is recovered whole."""
    worse = spread(per_run(np.maximum, codes, 2, -1), 2, codes.shape[-1], -1)
    return np.where((codes == ACCEPTED) & (worse != ACCEPTED), fallbacks, codes)


def _on_casts(
    route: Scored | Split,
    gemm: Gemm,
    options: Options,
    problem: Problem,
    context: underflow.Context,
) -> Tiled:
    a, b, wide = _narrow(gemm.a), _narrow(gemm.b), gemm.a.dtype == np.float64
    cast_a, cast_b = cast.cast(a, options.stochastic), cast.cast(b, options.stochastic)
    not_finite = scoring.not_finite(a, b)
    size = abs(gemm.alpha) * scoring.magnitude(cast_a.x, cast_b.x)
    casts, scored = (cast_a, cast_b), route if isinstance(route, Scored) else None
    insists = options.may_use_fp64(problem.arithmetic)
    if scored:
        d, scores, accepted, least_norm = _first_pass(scored, casts, gemm, options, problem)
        accepted = accepted & ~(not_finite & wide)
    else:
        d, scores = np.empty(gemm.shape, gemm.a.dtype), np.full(size.shape, np.nan)
        accepted, least_norm = np.zeros(size.shape, bool), np.zeros(size.shape)

    def suffices(engine: Engine) -> np.ndarray | bool:
        error = gemm.with_c(size, least_norm) * engine.error_bound.at(gemm.k)
        return not insists or scoring.meets(error, least_norm, tile_entries(*d.shape[-2:]), options)

    hazards = not_finite * Hazard.NOT_FINITE
    fallbacks = scoring.choose_engines(route.engines, hazards | Hazard.WIDE_RANGE, suffices)
    codes = np.where(accepted, ACCEPTED, scoring.choose_engines(route.engines, hazards, suffices))

    if scored and scored.checks_accepted and accepted.any():
        most = underflow_check.most_stages(problem, planner.TARGET)
        need = underflow_check.need_per_tiny(scored.first_pass.summation)
        lost = scoring.too_wide((a, b), (cast_a.grid, cast_b.grid), need, most)
        codes = np.where(accepted & lost, fallbacks, codes)
    if (on_parts := codes == recovery.code_of(split.ENGINE)).any():
        codes = np.where(on_parts & underflow.rejects(a, b, context), fallbacks, codes)
    is_square = a.shape[-2] == b.shape[-2]
    if scored and scored.checks_accepted and is_square and not problem.symmetric:
        images = scoring.recovered_images(cast_a, cast_b, codes != ACCEPTED)
        codes = np.where(images & (codes == ACCEPTED), fallbacks, codes)
    if problem.is_complex:
        codes = _whole_pairs(codes, fallbacks)

    for engine in route.engines:
        _recover(engine, codes == recovery.code_of(engine), gemm, d)
    return Tiled(d, scores, codes, size)


def follow(
    route: routes.Route, gemm: Gemm, options: Options, problem: Problem, context: underflow.Context
) -> Tiled:
    if isinstance(route, Scored | Split):
        return _on_casts(route, gemm, options, problem, context)
    assert isinstance(route, Direct)
    count, depth = route.split_k
    slices = (slice(i * depth, (i + 1) * depth) for i in range(count))
    sums = (engines.multiply(route.engine, gemm.a[..., k], gemm.b[..., k]) for k in slices)
    return unscored(gemm, sum(sums, np.zeros(())), recovery.code_of(route.engine))


def _unmet(tiled: Tiled, gemm: Gemm, options: Options, problem: Problem) -> np.ndarray:
    """The recovered tiles that are not sure to meet the tolerance."""
    norm, entries, k = tile_norms(tiled.d), tile_entries(*gemm.shape[-2:]), gemm.k
    size = gemm.with_c(tiled.size, norm)
    bounds = np.array([np.nan, *(engine.error_bound.at(k) for engine in recovery.TABLE)])
    error = size * bounds[tiled.codes]
    if problem.real == "float32":
        # An FP64 sum is still stored as float32, and each addition may round to a subnormal step.
        steps = (k + 1) * max(abs(gemm.alpha), 1) * np.sqrt(entries)
        error += norm * bound.FP32_ROUNDING + (size > 0) * bound.SUBNORMAL * steps
    met = np.isfinite(norm) & scoring.meets(error, norm, entries, options)
    return (tiled.codes != ACCEPTED) & ~met


def _pairs(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).view(x.real.dtype)


def _as_real(a: np.ndarray, b: np.ndarray, c: np.ndarray | None, alpha: complex) -> Gemm:
    """A row of A interleaves (re, im), and a column of B becomes two."""
    if alpha.imag:  # FP64 folds it into B with no rounding that matters
        b, alpha = alpha * b, 1
    b = np.stack([_pairs(b.conj()), _pairs(b.imag + 1j * b.real)], -2)
    b = b.reshape(*b.shape[:-3], 2 * b.shape[-3], b.shape[-1])
    return Gemm(_pairs(a), b, None if c is None else _pairs(c), alpha.real)


def _gemm(request: Request, problem: Problem) -> Gemm:
    dtype = dtypes.COMPLEX_OF[problem.arithmetic] if problem.is_complex else problem.arithmetic
    a, b = (host.values(request.views[name]).astype(dtype, copy=False) for name in "AB")
    a, b = np.atleast_2d(a), b[None] if problem.vector_b else b.mT
    a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)  # so that strides change no bits
    c = None
    if request.beta:
        c = _matrices(request, problem, "C").astype(complex if problem.is_complex else float)
        c = c * (request.beta if request.beta.imag else request.beta.real)
    if problem.is_complex:
        return _as_real(a, b, c, request.alpha)
    return Gemm(a, b, c, request.alpha.real)


def _matrices(request: Request, problem: Problem, name: str) -> np.ndarray:
    x = request.scalars[name] if name in request.scalars else host.values(request.views[name])
    paired = name in problem.paired
    shape = (*problem.batch, problem.m, problem.width(paired))
    x = np.broadcast_to(x, problem.shape_of(paired)).reshape(shape)
    return x[..., :1] if x.strides[-1] == 0 and paired else x  # which may be used at both widths


def _reduced(output: Output, values: np.ndarray) -> np.ndarray:
    reduce, values = REDUCTIONS[output.reduction], values.astype(np.float64)
    if output.per != "tile":
        return reduce(values, -1 if output.per == "row" else -2)
    for axis, side in (-1, TILE // 2 if output.paired else TILE), (-2, TILE):
        if values.shape[axis]:
            values = np.stack([reduce(x, axis) for x in panels(values, side, axis)], axis)
    return values


def _tiled(
    request: Request, route: routes.Route, options: Options, problem: Problem
) -> tuple[Tiled, np.ndarray]:
    """With the tiles that are unmet."""
    if not problem.tile_count:  # the operands are not read, however long they are
        d = np.empty((*problem.batch, *problem.extents[:2]), problem.arithmetic)
        none = np.empty((*problem.batch, *problem.grid), bool)
        return Tiled(d, none, none.astype(int), none), none
    gemm = _gemm(request, problem)
    stacks = routes.computed(route, problem, options) is not problem
    of_c = problem.as_matrices(request.views["C"].layout) if request.beta else None
    is_line = of_c is not None and 0 in of_c.strides[-2:]
    context = underflow.Context.of(gemm.alpha, gemm.c, is_line, stacks)
    tiled = follow(route, gemm, options, problem, context)
    return tiled, _unmet(tiled, gemm, options, problem)


def run(request: Request, options: Options) -> Outcome:
    problem, graph = request.problem(options), request.typed(options).epilogue
    route = planner.choose(problem, options)
    options = dataclasses.replace(options, atol=options.atol_for(problem))
    out, extras = request.results(problem, graph)
    with np.errstate(all="ignore"):
        tiled, unmet = _tiled(request, route, options, problem)
        d = tiled.d
        if problem.is_complex:
            d = np.ascontiguousarray(d, problem.real).view(problem.result)
        d = mirrored(d) if problem.symmetric else d
        values = evaluate(graph, [d, *(_matrices(request, problem, x) for x in graph.operands)])
        for output, view in zip(graph.outputs, extras, strict=True):
            value = values[output.step]
            value = value if output.per == "entry" else _reduced(output, value)
            host.store(view, np.reshape(value, view.layout.shape))
        if out and graph.result is not None:
            host.store(out, values[graph.result].reshape(out.layout.shape))
    report = make_report(route, problem, "numpy", tiled.scores, tiled.codes, unmet)
    return out and out.owner, [view.owner for view in extras], report
