"""The programs that one plan has run on GPUs, kept by the shapes of their calls."""

import random
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..._prepared import Prepared
from ..._runtime import driver
from ..._runtime.executable import Executable
from ..._runtime.layout import VECTOR_BYTES, Layout
from ..._runtime.program import Program
from ..._runtime.target import Target
from ...epilogues._graph import Graph
from .. import assembly, tuning
from ..first_pass.first_pass import Config
from ..options import Options
from ..problem import Problem
from ..routes import choice as routes
from .request import Request

MOST_KEPT = 8192  # programs, of about 10 KB each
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
    results: tuple[Layout, ...]  # to allocate: D unless it has a place, then the extra outputs
    workspace_bytes: int
    dangers: tuple[Danger, ...]
    endangered: frozenset[str]
    reported: Reported | None


def _dangers(layouts: Mapping[str, Layout]) -> tuple[Danger, ...]:
    spans = {name: (i, *x.span()) for i, (name, x) in enumerate(layouts.items())}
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
        self._options, self._forced = options, forced
        self._tuned: dict[Target, Mapping[tuple[int, ...], Config]] = {}
        self._routes = defaultdict[Graph, routes.Known](dict)  # by the typed epilogue
        self._kept: dict[Hashable, Planned] = {}
        self._keys: list[Hashable] = []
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

    def add(self, key: Key, gpu: driver.Gpu, request: Request, addresses: Sequence[int]) -> Planned:
        """Raises if the request's arguments do not fit each other."""
        options, target, layouts = request.typed(self._options), self.target(gpu), request.layouts()
        problem = request.problem(options, layouts)
        dangers = _dangers(layouts) if "out" in layouts else ()
        endangered = _endangered(dangers, addresses)
        traits = assembly.Traits(
            request.beta != 0, request.wants_report, *request.folded(), endangered
        )
        outputs = options.epilogue.outputs
        results = tuple(map(problem.layout_of, outputs))
        if "out" not in layouts and options.epilogue.result is not None:
            layouts["out"] = problem.out
            results = layouts["out"], *results

        tuned, known = self._first_pass(target, problem), self._routes[options.epilogue]
        route = routes.choose(problem, options, target, tuned, known)
        program = assembly.assemble(route, problem, options, target, layouts, traits)
        slots = len(layouts) + len(outputs) + 1, 2 + len(request.scalars)
        executable = Executable(gpu, program, *slots)
        reported = Reported(problem, route, program) if traits.wants_report else None
        size = program.workspace_bytes
        planned = Planned(executable, results, size, dangers, endangered, reported)
        self._keep(key, planned)
        return planned

    def _keep(self, key: Hashable, planned: Planned) -> None:
        """Evict at random: FIFO always misses when shapes cycle beyond the cache's size."""
        keys = self._keys
        with self._lock:
            if key in self._kept and self._kept[key].endangered != planned.endangered:
                key = key, planned.endangered
            if key in self._kept:
                return
            if len(keys) < MOST_KEPT:
                keys.append(key)
            else:
                dropped = self._dice.randrange(len(keys))
                del self._kept[keys[dropped]]
                keys[dropped] = key
            self._kept[key] = planned

    def _first_pass(self, target: Target, problem: Problem) -> Config | None:
        if target not in self._tuned:
            self._tuned[target] = tuning.winners(target)
        return self._forced or self._tuned[target].get((*problem.extents, problem.count))
