"""The scored route: cast, first pass, score, and an engine for each tile that is not accepted."""

import itertools
from typing import NamedTuple

from .. import _engines
from .._engines import Engine, split, streamed_pass
from .._engines.engine import Share, Slicing
from .._model import bound
from .._model.problem import UNSLICED_SIDE, Layout, Problem, ceil_div, round_up
from .._model.sizes import max, min
from .._model.summation import even_depth
from .._program import bands
from .._program.arguments import NORM_BYTES, TileList
from .._program.memory import ALIGNMENT, Matrices, Workspace
from .._program.steps import Step
from .._program.work import Work
from .._scoring import assign, audit, guard, score
from .._stages import cast, convert, finish, first_pass, gather, pilot, sums
from .._stages.first_pass import Schedule

FirstPass = Schedule | streamed_pass.Schedule

_LEAST_SLICED_K = 16384  # from here on, one more launch that finds nothing to do costs little
_LEAST_SLICE = 1024
# Up to so many tiles for each SM, one flagged tile's whole K takes about as long as the first pass.
_MOST_SLICED_WAVES = 8
_CHEAP_SLICE = 4096  # its sums cost a few percent of its products, even if every tile is flagged


class _Side(NamedTuple):
    """One operand's buffers."""

    first: cast.Storage  # what the cast writes
    parts: cast.Storage  # where the high and low parts are, once they have been made
    redo: int  # per panel: a guessed scale was wrong
    needed: int  # per panel: an engine reads its parts
    prepared: bool = False


class _Counters(NamedTuple):
    """One word each, as the jobs describe them."""

    hopeless: int
    redo: int
    finished: int
    flagged: int
    needed: int


class _Buffers(NamedTuple):
    a: _Side
    b: _Side
    flags: int  # the words that start at zero: marks, counts and counters
    flag_count: int
    counters: _Counters
    first_pass_counters: int
    split_counters: int
    engine_counters: int  # by code
    first_pass_slots: int
    split_slots: int
    lists: guard.Lists
    norms: int
    sums: sums.TileSums
    scores: int
    engines: int
    fallbacks: int
    doubted: int
    missed: int  # per pilot
    spent: int  # the workspace's mark, past which only the engines on FP16 parts need anything
    held_bytes: int  # before that


class Scored(NamedTuple):
    cast: str  # its mode
    first_pass: FirstPass | None  # None when no tile can be accepted
    split_slicing: Slicing
    piloted: bool
    engines: tuple[Engine, ...]  # by cost
    recovers: bool
    guards_accepted: bool  # accepted tiles keep the floor per entry
    insists: bool  # a tile goes to the first engine that meets the tolerance, not only copes

    @property
    def makes_parts(self) -> bool:
        """Whether high and low parts are made after the first pass."""
        wanted = self.recovers and any(engine.on_fp16_parts for engine in self.engines)
        return wanted and self.first_pass is not None

    @property
    def streaming(self) -> streamed_pass.Schedule | None:
        return self.first_pass if isinstance(self.first_pass, streamed_pass.Schedule) else None

    @property
    def need_per_tiny(self) -> float:
        return guard.need_per_tiny(self.first_pass.summation) if self.first_pass else 0.0

    def workspace_bytes(self, problem: Problem) -> int:
        workspace = Workspace(0)
        _lay_out(self, problem, workspace, Workspace(0))
        return workspace.size

    def steps(self, work: Work, workspace: Workspace, wants_report: bool) -> list[Step]:
        unmet = audit.place(work, workspace, wants_report)
        buffers = _lay_out(self, work.problem, workspace, Workspace(work.prepared))
        work = work._replace(call=work.call._replace(norms=buffers.norms))
        return _steps(self, work, buffers, workspace, wants_report, unmet)


def _storage(
    route: Scored,
    name: str,
    sizes: tuple[int, int, int],
    tiny: int,
    workspace: Workspace,
    home: Workspace,
) -> tuple[cast.Storage, cast.Storage]:
    """The cast goes into `home`. Low parts overwrite it, unless it belongs to prepared weights."""
    matrices, rows, k = sizes
    overwrites = route.makes_parts and home is workspace
    first = cast.place(home, name, *sizes, route.cast, room_for_parts=overwrites)
    if not route.makes_parts:
        return first, first
    parts = first._replace(tiny=tiny)
    if not overwrites:
        nbytes = 2 * matrices * rows * cast.pitch_of(k, 2)
        roots = cast.take_rows(workspace, f"{name}'s parts' roots", matrices, rows)
        parts = parts._replace(data=workspace.take(f"{name}'s parts", nbytes), roots=roots)
    return first, parts


def room_of_low_parts(problem: Problem) -> int:
    """The bytes that A's cast leaves free for them, which the first pass may use until then."""
    (m, _, k), (matrices, _) = problem.extents, problem.distinct
    return 2 * matrices * m * cast.pitch_of(k, 1)


def _streamed(side: _Side) -> _Side:
    """The first pass converts it, so it has no statistics."""
    first, parts = (x._replace(stats=0) for x in (side.first, side.parts))
    return side._replace(first=first, parts=parts, prepared=True)


def _slots(
    route: Scored, problem: Problem, a: _Side, b: _Side, workspace: Workspace
) -> tuple[int, int]:
    """Where the sums of the first pass wait, and those of the split engine."""
    slices, room = route.split_slicing.slices, room_of_low_parts(problem)
    of_first = route.first_pass.slot_bytes if route.first_pass else 0
    of_split = problem.tile_count * slices * split.SLOT_BYTES if slices > 1 else 0
    borrows = route.streaming or (route.makes_parts and of_first <= room - ALIGNMENT)
    nbytes = of_split if borrows else max(of_first, of_split)
    own = workspace.take("partial sums", nbytes) if nbytes else 0
    if route.streaming:  # which leaves one cast unwritten
        return (b if route.streaming.transposed else a).first.data, own
    return a.first.data + round_up(room, ALIGNMENT) if borrows else own, own


def _lay_out(route: Scored, problem: Problem, workspace: Workspace, weights: Workspace) -> _Buffers:
    (m, n, k), (in_a, in_b), tiles = problem.extents, problem.distinct, problem.tile_count
    codes = len(_engines.names())
    panels_a, panels_b = in_a * ceil_div(m, bound.TILE), in_b * ceil_div(n, bound.TILE)
    per_row = bound.TILE if route.makes_parts else 0
    lengths = [panels_a * per_row, panels_b * per_row, panels_a, panels_a, panels_b, panels_b]
    lengths += [route.first_pass.counters if route.first_pass else 0]
    lengths += [split.counters(tiles, route.split_slicing.slices)]
    lengths += [codes, codes, *[1] * len(_Counters._fields)]
    start = workspace.mark
    flags = workspace.take("flags", 4 * sum(lengths))
    starts = [flags + 4 * words for words in itertools.accumulate(lengths[:-1], initial=0)]
    tiny_a, tiny_b, redo_a, needed_a, redo_b, needed_b, *starts = starts
    first_pass_counters, split_counters, engine_counters, listed, *counters = starts
    lists = guard.Lists(workspace.take("lists", 4 * len(_engines.TABLE) * tiles), listed)
    scores, engines = workspace.take("scores", 8 * tiles), workspace.take("engines", tiles)
    spent = workspace.mark

    a = _Side(*_storage(route, "A", (in_a, m, k), tiny_a, workspace, workspace), redo_a, needed_a)
    if problem.halved:  # B is A, which is cast once
        b = a._replace(redo=redo_b, prepared=True)
    else:
        prepared = problem.prepared == route.cast and not problem.is_complex
        home = weights if prepared else workspace
        b = _Side(
            *_storage(route, "B", (in_b, n, k), tiny_b, workspace, home), redo_b, needed_b, prepared
        )
    if route.streaming:
        a, b = (a, _streamed(b)) if route.streaming.transposed else (_streamed(a), b)
    chunks = streamed_pass.CHUNKS if route.streaming else 0
    summarised = panels_a + panels_b if route.guards_accepted else 0
    return _Buffers(
        a,
        b,
        flags,
        sum(lengths),
        _Counters(*counters),
        first_pass_counters,
        split_counters,
        engine_counters,
        *_slots(route, problem, a, b, workspace),
        lists,
        workspace.take("norms", NORM_BYTES * tiles),
        sums.place(workspace, problem, summarised, chunks) if route.first_pass else sums.TileSums(),
        scores,
        engines,
        workspace.take("fallbacks", tiles),
        workspace.take("doubted", tiles) if route.guards_accepted else 0,
        workspace.take("missed", pilot.COUNT) if route.piloted else 0,
        spent,
        spent - start,
    )


class _Operands(NamedTuple):
    a: cast.Operand
    b: cast.Operand


def _first_steps(
    route: Scored, work: Work, buffers: _Buffers, first: _Operands, scores: bool
) -> list[Step]:
    """The cast and the first pass."""
    pilots, counters, options = pilot.Pilots(), buffers.counters, work.options
    if route.piloted and route.first_pass:
        tolerance = options.tau, options.atol_for(work.problem)
        truncation = pilot.Truncation.of(route.first_pass.summation)
        pilots = pilot.Pilots(
            pilot.COUNT, counters.hopeless, buffers.missed, *tolerance, truncation
        )
    padded_k = cast.pitch_of(work.product.k, 1)
    job = cast.CastJob(
        work.gemm, *first, padded_k, counters.redo, buffers.flags, buffers.flag_count, pilots
    )
    job, passes = job._replace(stacked_rows=work.stacked_rows), []
    if route.first_pass:
        summing = sums.SumsJob(
            work.product,
            *first,
            buffers.sums if scores else sums.TileSums(),
            sums.squares(work.problem),
            even_depth(work.product.k, buffers.sums.chunks),
            route.need_per_tiny,
        )
        waiting = buffers.first_pass_slots, buffers.first_pass_counters
        if isinstance(route.first_pass, Schedule):
            passes = [first_pass.step(work, route.first_pass, summing, pilots.hopeless, *waiting)]
        else:
            job = job._replace(streamed=streamed_pass.streamed(route.first_pass, summing))
            passes = [streamed_pass.step(work, route.first_pass, summing, *waiting)]
    return cast.steps(work.target, route.cast, job, work.originals) + passes


def _score_step(route: Scored, work: Work, buffers: _Buffers, judged: score.Judged) -> Step:
    counters = buffers.counters
    if not route.first_pass:
        assigning = assign.AssignJob(
            work.product,
            judged.a,
            judged.b,
            buffers.scores,
            buffers.engines,
            buffers.fallbacks,
            buffers.lists.of(route.engines[0], work.product.tiles),
            counters.flagged,
            guard.SPLIT_NEED_PER_TINY,
            assign.by_hazards(route.engines),
        )
        return assign.step(guard.kernel(work.target).build, assigning)
    order = route.first_pass.summation
    job = score.ScoreJob(
        judged,
        score.Ladder.of(route.engines, route.insists),
        buffers.sums,
        buffers.scores,
        buffers.fallbacks,
        counters.hopeless if route.piloted else 0,
        buffers.doubted,
        counters.flagged,
        counters.needed,
        order.loss,
        order.drift,
        order.pieces,
        guard.may_accept(work.options, order),
    )
    return score.step(work, job)


def _guard_steps(
    route: Scored, work: Work, buffers: _Buffers, first: _Operands, parts: _Operands
) -> list[Step]:
    """The low parts come first, since the guard needs their count of tiny values."""
    steps, counters = [], buffers.counters
    if route.makes_parts:
        b, padded_k = (
            cast.ABSENT if work.problem.halved else parts.b,
            cast.pitch_of(work.product.k, 1),
        )
        casting = cast.CastJob(work.gemm, parts.a, b, padded_k, counters.needed)
        steps.append(cast.low_parts(work.target, route.cast, casting, work.originals))
    steps += convert.when(counters.flagged, work.widening)
    job = guard.GuardJob(
        work.product,
        (guard.Cast(*first, route.need_per_tiny), guard.Cast(*parts, guard.SPLIT_NEED_PER_TINY)),
        buffers.doubted,
        buffers.engines,
        buffers.fallbacks,
        buffers.lists,
        counters.finished,
        counters.flagged,
        work.problem.is_complex,
    )
    return [*steps, guard.step(work.target, job)]


def _banded_steps(
    work: Work,
    buffers: _Buffers,
    workspace: Workspace,
    lists: dict[Engine, TileList],
    judged: score.Judged,
    unmet: int,
) -> list[Step]:
    """The engines with no visitor tree, and the finishing kernel, in memory that is spent."""
    workspace.rewind(buffers.spent)
    cut, steps, divided = bands.cut(work, buffers.held_bytes + audit.nbytes(work)), [], []
    for engine, tiles in lists.items():
        code = _engines.code_of(engine)
        dividing, by_band = finish.divide(work, cut, tiles, buffers.engines, code, workspace)
        steps += dividing
        divided.append(by_band)
    for part, *own in zip(bands.parts(work, cut, workspace), *divided, strict=True):
        for engine, tiles in zip(lists, own, strict=True):
            share = Share(tiles, part.work.raw, Slicing(1, work.product.k))
            steps.append(engine.step(part.work, share))
        steps += audit.steps(work, part, judged, unmet) + finish.steps(work, part, own)
    return steps


def _raw_steps(work: Work, buffers: _Buffers, engine: Engine, share: Share) -> list[Step]:
    """Of an engine that reads the operands as they are. A few deep tiles would leave most SMs
    idle, so it slices them, into A's cast, which is spent by then."""
    problem, k, sms = work.problem, work.product.k, work.target.sms
    has_many = problem.tile_count > _MOST_SLICED_WAVES * sms
    if k < _LEAST_SLICED_K or has_many or min(problem.m, problem.n) >= UNSLICED_SIDE:
        return [engine.step(work, share)]
    most = max(sms // problem.tile_count, k // _CHEAP_SLICE)
    to = Matrices(buffers.a.first.data, Layout.dense(work.raw.layout.shape, "float64"))
    fitting = room_of_low_parts(problem) // to.layout.nbytes  # as large as the cast itself
    depth = even_depth(k, max(min(most, k // _LEAST_SLICE, fitting), 1))
    if (slices := ceil_div(k, depth)) == 1:
        return [engine.step(work, share)]
    flagged = gather.Flagged(buffers.engines, _engines.code_of(engine), share.tiles.length)
    return [
        engine.step(work, share._replace(to=to, slicing=Slicing(slices, depth))),
        gather.step(work, to, slices, flagged),
    ]


def _steps(
    route: Scored,
    work: Work,
    buffers: _Buffers,
    workspace: Workspace,
    wants_report: bool,
    unmet: int,
) -> list[Step]:
    sides = (work.sources.a, buffers.a), (work.sources.b, buffers.b)
    first = _Operands(*(cast.operand(x, s.first, route.cast, s.redo, s.prepared) for x, s in sides))
    parts = _Operands(*(cast.operand(x, s.parts, "split", s.needed, s.prepared) for x, s in sides))
    steps = _first_steps(route, work, buffers, first, scores=route.recovers or wants_report)
    if not (route.recovers or wants_report):
        return steps

    judged = score.Judged(work.gemm, score.tolerance(work), *parts, buffers.norms, buffers.engines)
    steps.append(_score_step(route, work, buffers, judged))
    unfinished, whole_k = dict[Engine, TileList](), Slicing(1, work.product.k)
    if route.recovers:
        steps += _guard_steps(route, work, buffers, first, parts)
        for engine in route.engines:
            tiles = buffers.lists.of(engine, work.product.tiles)
            counter = buffers.engine_counters + 4 * _engines.code_of(engine)
            share = Share(tiles, work.raw, whole_k, None, (parts.a.base, parts.b.base), counter)
            if engine is split.ENGINE:
                to = work.raw._replace(address=buffers.split_slots)
                share = share._replace(
                    to=to, slicing=route.split_slicing, counter=buffers.split_counters
                )
            if engine.on_fp16_parts:
                steps.append(engine.step(work, share))
            else:
                steps += [] if work.is_banded else _raw_steps(work, buffers, engine, share)
                unfinished[engine] = tiles
    steps += audit.steps(work, whole := bands.Part.whole(work), judged, unmet)
    if work.is_banded and unfinished:
        return steps + _banded_steps(work, buffers, workspace, unfinished, judged, unmet)
    return steps + finish.steps(work, whole, [*unfinished.values()])
