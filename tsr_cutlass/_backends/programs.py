"""The programs that one plan has run on GPUs, kept by the shapes of their calls.

Planning a call takes far longer than launching it. So it is recorded as formulas of the arrays'
shapes and strides, and a later call for which the planner would decide alike only evaluates those.
"""

import functools
import itertools
import random
import threading
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._model.formulas import Formulas
from .._model.options import Options
from .._model.problem import VECTOR_BYTES, Layout, Problem
from .._model.sizes import Tape
from .._model.target import Target
from .._planner import assembly, routes, tuning
from .._prepared import Prepared
from .._program.steps import Program
from .._runtime import driver
from .._runtime.executable import Executable, Fitted
from .._stages.first_pass import Config
from .request import Request

MOST_KEPT = 8192  # sets of shapes that share a tape's executable, and take about 3 KB each
MOST_KEPT_ALONE = 512  # those with one of their own, which is ten times as large
_NONE: frozenset[str] = frozenset()

# An input's name, its number, out's number, and the distances from out between which they overlap.
Danger = tuple[str, int, int, int, int]
Key = tuple[Any, ...]  # all else that matters, and then each array's shape, strides and type


def key_of(
    device: int,
    names: Iterable[str],
    scalars: Mapping[str, float],
    layouts: Sequence[Any],
    addresses: Sequence[int],
    reads_c: bool,
    weights: Prepared | None,
    unusual: Hashable = None,
) -> Key:
    """All that a program depends on, but for what overlaps its out."""
    a, b, cast = addresses[0], addresses[1], weights and weights._cast
    aligned_a, aligned_b = not a % VECTOR_BYTES, not b % VECTOR_BYTES
    kinds = map(type, scalars.values()) if scalars else ()
    return (device, aligned_a, aligned_b, a == b, reads_c, cast, unusual, *names, *kinds), *layouts


class Reported(NamedTuple):
    """What a report is read by."""

    problem: Problem
    route: routes.Route
    program: Program


class Planned(NamedTuple):
    executable: Executable
    fitted: Fitted
    results: tuple[Layout, ...]  # to allocate: D unless it has a place, then the extra outputs
    workspace_bytes: int
    dangers: tuple[Danger, ...]
    endangered: frozenset[str]
    reported: Reported | None


class _Outline(NamedTuple):
    """A `Planned` for all the shapes of one tape. Its sizes are places on that tape."""

    executable: Executable
    results: list[Layout]
    workspace_bytes: int
    reported: Reported | None
    is_shared: bool  # or else its tape has only constants

    def filled(
        self, values: Sequence[Any], dangers: tuple[Danger, ...], endangered: frozenset[str]
    ) -> Planned:
        results = [_mapped(values.__getitem__, layout) for layout in self.results]
        return Planned(
            self.executable,
            self.executable.fit(values),
            tuple(results),
            values[self.workspace_bytes],
            dangers,
            endangered,
            self.reported,
        )


def _mapped(function: Any, layout: Layout) -> Layout:
    shape, strides, dtype = layout
    return Layout(tuple(map(function, shape)), tuple(map(function, strides)), dtype)


def _dangers(names: Iterable[str], layouts: Iterable[Layout]) -> tuple[Danger, ...]:
    spans = {name: (i, *x.span()) for i, (name, x) in enumerate(zip(names, layouts, strict=True))}
    out, start, end = spans.pop("out")
    return tuple(
        [(name, i, out, start - high, end - low) for name, (i, low, high) in spans.items()]
    )


def _endangered(dangers: Iterable[Danger], addresses: Sequence[int]) -> frozenset[str]:
    """The inputs that share memory with out."""
    found = _NONE
    for name, own, out, low, high in dangers:
        if low < addresses[own] - addresses[out] < high:
            found |= {name}
    return found


class Programs:
    """It holds shapes, and never arrays."""

    def __init__(self, options: Options, forced: Config | None = None) -> None:
        """`forced` overrides the choice of the first pass, for tuning."""
        self._options, self._forced, self._formulas = options, forced, Formulas[_Outline]()
        self._tuned: dict[Target, Mapping[tuple[int, ...], Config]] = {}
        self._kept: dict[Hashable, Planned] = {}
        self._shared_keys, self._lone_keys = list[Hashable](), list[Hashable]()
        self._lock, self._dice = threading.Lock(), random.Random(0)

    def target(self, gpu: driver.Gpu) -> Target:
        return Target.of(gpu.capability, self._options.backend, gpu.sms, gpu.name)

    def find(self, key: Key, addresses: Sequence[int]) -> Planned | None:
        planned = self._kept.get(key)
        if planned and planned.dangers:
            endangered = _endangered(planned.dangers, addresses)
            if endangered != planned.endangered:
                planned = self._kept.get((key, endangered))
        return planned

    def add(
        self,
        key: Key,
        names: Collection[str],
        addresses: Sequence[int],
        request: Request | None = None,
    ) -> Planned | None:
        """With no request, which has been checked, it may only replay a tape."""
        shapes, strides, types = key[1::3], key[2::3], key[3::3]
        sizes = list(itertools.chain(*shapes, *strides))
        dangers = _dangers(names, map(Layout, shapes, strides, types)) if "out" in names else ()
        endangered = _endangered(dangers, addresses)
        family = key[0], types, *map(len, shapes), endangered, bool(request and request.symmetric)

        if request is None:
            found = self._formulas.replay(family, sizes)
        elif request.wants_report:  # which needs the route itself, and waits for the GPU anyway
            found = self._outline(request, endangered, sizes, tape := Tape()), tape.values
        else:
            outline = functools.partial(self._outline, request, endangered)
            found = self._formulas.evaluate(family, outline, sizes)
        if found is None:
            return None
        outlined, values = found
        planned = outlined.filled(values, dangers, endangered)
        self._keep(key, planned, outlined.is_shared)
        return planned

    def _keep(self, key: Hashable, planned: Planned, is_shared: bool) -> None:
        """Dropping the oldest would drop each of a long cycle's shapes just before it is needed."""
        keys = self._shared_keys if is_shared else self._lone_keys
        with self._lock:
            if key in self._kept and self._kept[key].endangered != planned.endangered:
                key = key, planned.endangered
            if key in self._kept:
                return
            if len(keys) < (MOST_KEPT if is_shared else MOST_KEPT_ALONE):
                keys.append(key)
            else:
                dropped = self._dice.randrange(len(keys))
                del self._kept[keys[dropped]]
                keys[dropped] = key
            self._kept[key] = planned

    def _first_pass(self, target: Target, problem: Problem) -> Config | None:
        if target not in self._tuned:
            self._tuned[target] = tuning.winners(target)
        wanted = (*problem.extents, problem.count)
        # Looking it up by its hash would pin every size.
        tuned = (config for shape, config in self._tuned[target].items() if shape == wanted)
        return self._forced or next(tuned, None)

    def _outline(
        self, request: Request, endangered: frozenset[str], sizes: Sequence[int], tape: Tape
    ) -> _Outline:
        gpu = driver.gpu(request.views["A"].device)
        options, target, unread = request.typed(self._options), self.target(gpu), iter(sizes)
        traits = assembly.Traits(
            request.beta != 0, request.wants_report, *request.folded(), endangered
        )
        given = request.layouts()
        shapes = [tuple(itertools.islice(unread, len(x.shape))) for x in given.values()]
        strides = [tuple(itertools.islice(unread, len(shape))) for shape in shapes]
        types = [x.dtype for x in given.values()]
        layouts = dict(zip(given, map(Layout, shapes, strides, types), strict=True))
        problem = request.problem(options, layouts)
        outputs = options.epilogue.outputs
        results = [problem.layout_of(x) for x in outputs]
        if "out" not in layouts and options.epilogue.result is not None:
            layouts["out"] = problem.out
            results.insert(0, layouts["out"])

        route = routes.choose(problem, options, target, self._first_pass(target, problem))
        program = assembly.assemble(route, problem, options, target, layouts, traits)
        addresses, numbers = len(layouts) + len(outputs) + 1, 2 + len(request.scalars)
        return _Outline(
            Executable(gpu, program, addresses, numbers, tape),
            [_mapped(tape.place_of, layout) for layout in results],
            tape.place_of(program.workspace_bytes),
            Reported(problem, route, program) if traits.wants_report else None,
            is_shared=bool(tape.inputs),
        )
