"""The programs that one plan has run on GPUs, kept by the shapes of their calls."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..._prepared import Prepared
from ..._runtime import driver
from ..._runtime.eviction import RandomCache
from ..._runtime.executable import Executable
from ..._runtime.layout import VECTOR_BYTES, Layout
from ..._runtime.program import Program
from ..._runtime.target import Target
from ...epilogues._graph import Graph
from .. import assembly, routes, tuning
from ..first_pass.first_pass import Config
from ..options import Options
from ..problem import Problem
from .request import Request

_NONE: frozenset[str] = frozenset()

# An input's name and slot, out's slot, and the range of distances from out at which they overlap.
Overlap = tuple[str, int, int, int, int]
Key = tuple[Any, ...]  # the call's traits, and then each array's shape, strides and type
Reported = tuple[Problem, routes.Route, Program]  # to read a report out of the workspace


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
    """All that a program depends on, except which inputs alias the output."""
    a, b, cast = addresses[0], addresses[1], weights and weights._cast
    aligned_a, aligned_b = not a % VECTOR_BYTES, not b % VECTOR_BYTES
    kinds = map(type, scalars.values()) if scalars else ()
    return (device, aligned_a, aligned_b, a == b, reads_c, cast, unusual, *names, *kinds), *layouts


class Planned(NamedTuple):
    executable: Executable
    results: tuple[Layout, ...]  # to allocate: D unless it has a place, then the extra outputs
    workspace_bytes: int
    overlaps: tuple[Overlap, ...]
    aliasing_out: frozenset[str]
    reported: Reported | None


def _overlaps(layouts: Mapping[str, Layout]) -> tuple[Overlap, ...]:
    spans = {name: (i, *x.span()) for i, (name, x) in enumerate(layouts.items())}
    out, start, end = spans.pop("out")
    return tuple(
        [(name, i, out, start - high, end - low) for name, (i, low, high) in spans.items()]
    )


def _aliasing_out(overlaps: Iterable[Overlap], addresses: Sequence[int]) -> frozenset[str]:
    """The inputs that share memory with out."""
    found = _NONE
    for name, own, out, low, high in overlaps:
        if low < addresses[own] - addresses[out] < high:
            found |= {name}
    return found


class Programs:
    """Plans and caches one plan's programs. It holds no arrays."""

    def __init__(self, options: Options, tuned: Config | None = None) -> None:
        """`tuned` takes the place of the tuning file's entry, while the tuner measures it."""
        self._options, self._tuned = options, tuned
        self._winners = functools.cache(tuning.winners)  # a plan reads the file once
        self._routes = defaultdict[Graph, routes.Known](dict)  # by the typed epilogue
        self._kept = RandomCache[Planned]()

    def target(self, gpu: driver.Gpu) -> Target:
        return Target.of(gpu.capability, self._options.backend, gpu.sms, gpu.name)

    def find(self, key: Key, addresses: Sequence[int]) -> Planned | None:
        planned = self._kept.get(key)
        if planned and planned.overlaps:
            aliasing_out = _aliasing_out(planned.overlaps, addresses)
            if aliasing_out != planned.aliasing_out:
                planned = self._kept.get((key, aliasing_out))
        return planned

    def add(self, key: Key, gpu: driver.Gpu, request: Request, addresses: Sequence[int]) -> Planned:
        """Raises if the request's arguments do not fit each other."""
        options, target, layouts = request.typed(self._options), self.target(gpu), request.layouts()
        problem = request.problem(options, layouts)
        overlaps = _overlaps(layouts) if "out" in layouts else ()
        aliasing_out = _aliasing_out(overlaps, addresses)
        traits = assembly.Traits(
            request.beta != 0, request.wants_report, *request.folded(), aliasing_out
        )
        outputs = options.epilogue.outputs
        results = tuple(map(problem.layout_of, outputs))
        if "out" not in layouts and options.epilogue.result is not None:
            layouts["out"] = problem.out
            results = layouts["out"], *results

        tuned = self._tuned or self._winners(target).get((*problem.extents, problem.count))
        route = routes.choose(problem, options, target, tuned, self._routes[options.epilogue])
        program = assembly.assemble(route, problem, options, target, layouts, traits)
        slots = len(layouts) + len(outputs) + 1, 2 + len(request.scalars)
        executable = Executable(gpu, program, *slots)
        reported = (problem, route, program) if traits.wants_report else None
        size = program.workspace_bytes
        planned = Planned(executable, results, size, overlaps, aliasing_out, reported)
        if self._kept.setdefault(key, planned).aliasing_out != aliasing_out:
            self._kept.setdefault((key, aliasing_out), planned)
        return planned
