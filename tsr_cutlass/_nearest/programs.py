"""The launches that prepare points, and those that search them."""

from .._gemm import bound as gemm_bound
from .._gemm.arguments import Call, Gemm, Panels, Product
from .._gemm.bound import TILE
from .._gemm.cast.convert import Copier
from .._gemm.first_pass.first_pass import TensorCall, tensor_map
from .._runtime import dtypes
from .._runtime.layout import Layout, ceil_div, round_up
from .._runtime.program import Launch, Program, persistent
from .._runtime.structs import Matrix
from .._runtime.target import Target
from .._runtime.workspace import Matrices, Workspace, batch_struct, symbol
from . import bound, kernels
from .bound import Metric
from .kernels import SearchParams, SearchPassParams, Side

_PITCH_STEP = 64  # of FP16 rows: a stage of the first pass
# Queries go in bands, whose records and whose other buffers each fit this.
_RECORD_BYTES, _OTHER_BYTES = 480 << 20, 128 << 20
_FEW_GROUPS = 512  # that eight lanes can read
_RECOVERY_ITEMS = 8192  # several for each warp that can run
# Scoring measures a point about this many times as slowly as recovery, and with a single warp.
_SCORING_COST, _MOST_MEASURED = 8, 8192


def _lay_out(target: Target, points: Matrices, metric: Metric, memory: Workspace) -> SearchParams:
    rows, width = points.layout.shape
    pitch, padded = round_up(width, _PITCH_STEP), round_up(rows, kernels.tile_of(target))
    halves, factors = (
        memory.take("points in FP16", 2 * rows * pitch),
        memory.take("factors", 8 * padded),
    )
    return SearchParams(
        Side(points.struct(), halves, factors, rows),
        memory.take("centre", 8 * pitch),
        memory.take("scale", 8),
        memory.take("biases", 4 * padded),
        bound.growth(width, gemm_bound.truncation(target)),
        metric,
        width,
        pitch,
    )


def _preparing(target: Target, params: SearchParams) -> list[Launch]:
    own, padded = kernels.kernels(target), round_up(params.points.rows, kernels.tile_of(target))
    return [
        Launch(own["find_centre"], (32 * params.pitch // kernels.CAST_THREADS, 1), params),
        Launch(own["find_scale"], (1, 1), params),
        Launch(own["cast_points"], (padded // kernels.ROWS_IN_CAST, 1), params),
    ]


def _first_pass(target: Target, search: SearchParams) -> Launch:
    def panels(side: Side, roots: int) -> Panels:
        return Panels(side.halves, roots, roots, (), 1, side.rows, 0, search.pitch)

    tile, kernel = kernels.tile_of(target), kernels.kernels(target)["search_pass"]
    m, n = search.queries.rows, round_up(search.points.rows, tile)
    down, across = ceil_div(m, TILE), n // TILE
    gemm = Gemm(Product(batch_struct(()), m, n, search.pitch, down, across, down * across))
    # The mainloop fetches a float for each query too, which nothing reads.
    a, b = panels(search.queries, search.queries.factors), panels(search.points, search.biases)
    params = SearchPassParams(TensorCall(Call(gemm, Matrix(), (), ()), a, b), search)
    if target.family == "sm80":
        return Launch(kernel, (down * across, 1), params)
    clusters = min(ceil_div(m, kernels.CLUSTER_ROWS) * (n // tile), target.sms // 2)
    return Launch(
        kernel, (2 * clusters, 1), params, (tensor_map(a, TILE), tensor_map(b, tile // 2))
    )


def _searching(
    target: Target, prepared: SearchParams, queries: Matrices, indices: Layout, workspace: Workspace
) -> list[Launch]:
    """The results' slots are the two after the arrays'."""
    own, tile, take = kernels.kernels(target), kernels.tile_of(target), workspace.take
    k, index_bytes = indices.shape[-1], dtypes.SIZES[indices.dtype]
    count, points = queries.layout.shape[0], prepared.points.rows
    tiles, in_tile = ceil_div(points, tile), bound.groups_in_tile(points, k, tile)
    if 8 * tiles * in_tile * TILE > _RECORD_BYTES:
        in_tile = 1
    most = min(_RECORD_BYTES // (8 * tiles * in_tile), _OTHER_BYTES // (8 * k + 40))
    most = max(most // kernels.CLUSTER_ROWS * kernels.CLUSTER_ROWS or most, 1)
    band = min(round_up(ceil_div(count, ceil_div(count, most)), kernels.CLUSTER_ROWS), most, count)
    sets = ceil_div(band, kernels.RECOVERED_QUERIES)
    items = min(_RECOVERY_ITEMS, sets * tiles)
    halves, factors = (
        take("queries in FP16", 2 * band * prepared.pitch),
        take("queries' factors", 8 * round_up(band, TILE)),
    )
    params = prepared._replace(
        thresholds=take("thresholds", 16 * band),
        records=take("records", 8 * band * tiles * in_tile),
        doubtful=take("doubtful queries", 16 * band),
        doubtful_count=take("their count", 4),
        rankings=take("rankings", 8 * k * kernels.RECOVERED_QUERIES * max(items, sets)),
        index_words=index_bytes // 4,
        k=k,
        groups=tiles * in_tile,
        groups_in_tile=in_tile,
        queries_in_warp=4 if k == 1 and tiles * in_tile <= _FEW_GROUPS else 1,
        most_measured=min(points // _SCORING_COST + tile, _MOST_MEASURED),
        recovery_items=items,
    )
    launches, row_bytes = [], queries.layout.strides[0] * dtypes.SIZES[queries.dtype]
    for first in range(0, count, band):
        rows, source = (
            min(band, count - first),
            queries._replace(address=queries.address + first * row_bytes),
        )
        params = params._replace(
            queries=Side(source.struct(), halves, factors, rows),
            distances=symbol(2) + 4 * k * first,
            indices=symbol(3) + index_bytes * k * first,
        )
        scoring = ceil_div(rows, kernels.SCORE_WARPS * params.queries_in_warp)
        recovering = ceil_div(max(items, sets), kernels.RECOVERY_WARPS)
        launches += [
            Launch(own["cast_queries"], (ceil_div(rows, kernels.ROWS_IN_CAST), 1), params),
            _first_pass(target, params),
            Launch(own["score_queries"], (scoring, 1), params),
            persistent(target, own["recover_queries"], recovering, kernels.RECOVERY_BLOCKS, params),
            persistent(target, own["join_slices"], scoring, 8, params),
        ]
    return launches


def _kept(target: Target, points: Layout, metric: Metric) -> tuple[Matrices, SearchParams, int]:
    """An index's memory, at the second slot: a dense copy of the points, and their cast."""
    memory = Workspace(symbol(1))
    copy = memory.matrices("points", points.shape, points.dtype, ())
    return copy, _lay_out(target, copy, metric, memory), memory.size


def kept_bytes(target: Target, points: Layout, metric: Metric) -> int:
    return _kept(target, points, metric)[2]


def preparation(target: Target, points: Layout, metric: Metric) -> Program:
    """Its slots are the points, the index's memory and the workspace."""
    (copy, params, _), copier = _kept(target, points, metric), Copier(target, Workspace(0))
    copier.convert(Matrices(symbol(0), points), copy)
    return Program(copier.launches + _preparing(target, params), (), 0)


def search(
    target: Target,
    queries: Layout,
    points: Layout,
    metric: Metric,
    indices: Layout,
    is_prepared: bool,
) -> Program:
    """Its slots are the queries, the points or an index's memory, the distances, the indices and
    the workspace."""
    workspace = Workspace(symbol(4))
    if is_prepared:
        params, launches = _kept(target, points, metric)[1], []
    else:
        params = _lay_out(target, Matrices(symbol(1), points), metric, workspace)
        launches = _preparing(target, params)
    launches += _searching(target, params, Matrices(symbol(0), queries), indices, workspace)
    return Program(launches, workspace.buffers, workspace.size)
