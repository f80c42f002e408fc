"""The search's kernels and their arguments."""

import functools
from pathlib import Path
from typing import Annotated, NamedTuple

from .._gemm import builds as gemm_builds
from .._gemm.bound import TILE
from .._gemm.first_pass.first_pass import MAPS_ARGUMENT, Config, TensorCall
from .._runtime import abi
from .._runtime.abi import Double, Doubles, Float, Floats, Int, Ints, Memory, Scalar, pointer
from .._runtime.jit.build import Build
from .._runtime.jit.source import Source, build_of, entry, fits
from .._runtime.program import Kernel
from .._runtime.structs import Matrix
from .._runtime.target import Target
from ..epilogues._graph import IDENTITY
from . import bound

CAST_THREADS, ROWS_IN_CAST = 256, 32  # of a block
SCORE_WARPS, RECOVERY_WARPS = 4, 2
RECOVERED_QUERIES = 16  # by one warp
RECOVERY_BLOCKS = 4  # on each SM
CLUSTER_ROWS = 2 * TILE  # Hopper's first pass has clusters of two, which share their points
BAND = 16  # rows of clusters that are walked together
_FOLDERS = (Path(__file__).parent,)
_CONFIGS = {"sm90": Config(2 * TILE, (2, 1), 4), "sm80": Config(TILE, (1, 1), 4)}


class Record(NamedTuple):
    """Of one query and one group of points. Both are lower bounds on scores."""

    least: Float  # its last byte is that point's column in the tile
    second: Float  # of all the other points


class Threshold(NamedTuple):
    """The line that takes a query's distance, or half its square, to a score."""

    slope: Double
    offset: Double


class Doubt(NamedTuple):
    """A query that is left to recovery."""

    limit: Annotated[int, Scalar("unsigned long long", "Q")]  # a key that k points are below
    threshold: Float
    query: Int


class Side(NamedTuple):
    source: Matrix = Matrix()
    halves: Memory = 0  # [row][pitch]
    factors: Doubles = 0  # see `factor_of`
    rows: Int = 0


class SearchParams(NamedTuple):
    points: Side
    centre: Doubles
    scale: Doubles
    biases: Floats  # per point: its own share of its score, less its slack
    growth: Double
    metric: Int
    width: Int
    pitch: Int
    queries: Side = Side()
    thresholds: Annotated[int, pointer(Threshold)] = 0
    records: Annotated[int, pointer(Record)] = 0  # [query][group]
    doubtful: Annotated[int, pointer(Doubt)] = 0
    doubtful_count: Ints = 0
    rankings: Memory = 0
    distances: Floats = 0
    indices: Ints = 0
    index_words: Int = 0  # of 32 bits
    k: Int = 0
    groups: Int = 0
    groups_in_tile: Int = 0
    queries_in_warp: Int = 0  # of scoring
    most_measured: Int = 0  # by scoring, for one query
    recovery_items: Int = 0  # that there is room for, if they are more than one to a set of queries


class SearchPassParams(NamedTuple):
    base: TensorCall
    search: SearchParams


def tile_of(target: Target) -> int:
    """The points in a tile of the first pass."""
    return _CONFIGS[target.family].width


def _first_pass(target: Target) -> Kernel:
    config, name = _CONFIGS[target.family], f"search_pass_{target.family}"
    threads, shared = config.threads(target), config.shared_bytes(target)
    block, bounds = [TILE, config.width, config.depth(target)], f"{threads}, 1"
    recipe = {"name": "emitted", "family": target.family, "block": block, "stages": config.stages}
    if target.family == "sm90":
        recipe |= {"cluster": [*config.cluster, 1], "policy": "tsr::sm90::SearchPass"}
        call = "tsr::sm90::run<emitted::Kernel, tsr::sm90::SearchPass>(params, maps)"
        body = fits("emitted::Kernel", shared)
        cluster = f"__cluster_dims__{(*config.cluster, 1)} "
        body += entry(f"{cluster}search_pass", bounds, SearchPassParams, call, MAPS_ARGUMENT)
    else:
        recipe["warps"] = [threads // 32, 1, 1]
        body = "using Kernel = tsr::sm80::SearchPass<emitted::Kernel, emitted::Tree>;\n"
        body += fits("Kernel", shared)
        body += entry("search_pass", bounds, SearchPassParams, "Kernel::run(params)")
    constants = {"SEARCH_TILE": config.width, "CLUSTER_ROWS": CLUSTER_ROWS, "BAND": BAND}
    source = Source([f"{name}.cuh"], [SearchPassParams], constants)
    epilogue = gemm_builds.Epilogue(IDENTITY, "float32", "float32")
    build = gemm_builds.with_epilogue(name, target, source, body, epilogue, [recipe], _FOLDERS)
    return Kernel(build, "search_pass", threads, shared)


@functools.cache
def kernels(target: Target) -> dict[str, Kernel]:
    calls = {  # each one's function, threads, and blocks on an SM
        "find_centre": ("find_centre", CAST_THREADS, 1),
        "find_scale": ("find_scale", CAST_THREADS, 1),
        "cast_points": ("cast<false>", CAST_THREADS, 3),
        "cast_queries": ("cast<true>", CAST_THREADS, 3),
        "score_queries": ("score", 32 * SCORE_WARPS, 5),
        "recover_queries": ("recover", 32 * RECOVERY_WARPS, RECOVERY_BLOCKS),
        "join_slices": ("join_slices", 32 * SCORE_WARPS, 1),
    }
    body = "".join(
        entry(name, f"{threads}, {blocks}", SearchParams, f"tsr::nearest::{function}(params)")
        for name, (function, threads, blocks) in calls.items()
    )
    constants = abi.constants_of(vars(bound)) | abi.constants_of(globals())
    constants |= {x.name: x.value for x in bound.Metric} | {"SEARCH_TILE": tile_of(target)}
    headers = "cast_vectors.cuh", "score_queries.cuh", "recover_queries.cuh"
    source = Source(headers, [SearchParams], constants)
    build = build_of(f"search_{target.family}", target, source, body, _FOLDERS)
    found = {name: Kernel(build, name, threads) for name, (_, threads, _) in calls.items()}
    return found | {"search_pass": _first_pass(target)}


def builds(target: Target) -> list[Build]:
    return list(dict.fromkeys(x.build for x in kernels(target).values()))
