"""One call, as a plan hands it to a backend."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..._arrays import Framework, View
from ..._prepared import Prepared
from ..._runtime.layout import HOST, VECTOR_BYTES, Layout
from ...epilogues._graph import Graph, with_operand_types
from ...report import Report
from .. import stacking
from ..options import Options
from ..problem import Problem, analyse


@dataclass(slots=True)
class Request:
    framework: Framework  # A's, which makes the results
    views: dict[str, View]  # A, B, and any of C, out and the epilogue's array operands
    alpha: complex
    beta: complex
    scalars: dict[str, float]  # the epilogue's other operands: floats, ints or bools
    stream: int | None
    weights: Prepared | None  # if B is
    wants_report: bool
    symmetric: bool = False  # B is a transposed view of A, and nothing else is added

    def layouts(self) -> dict[str, Layout]:
        return {name: view.layout for name, view in self.views.items()}

    def folded(self) -> tuple[complex, complex]:
        """alpha and beta where they are not real, so go into their matrices' copies. Or else 1."""
        return self.alpha if self.alpha.imag else 1, self.beta if self.beta.imag else 1

    def typed(self, options: Options) -> Options:
        """With an epilogue that knows the types of this call's operands."""
        if not (graph := options.epilogue).operands:
            return options
        types: tuple[Any, ...] = tuple(
            type(self.scalars[name]) if name in self.scalars else self.views[name].layout.dtype
            for name in graph.operands
        )
        return replace(options, epilogue=with_operand_types(graph, types))

    def problem(self, options: Options, layouts: Mapping[str, Layout] | None = None) -> Problem:
        """Raises if the arguments do not fit each other, or the options."""
        layouts = layouts or self.layouts()
        problem = analyse(layouts, options.out_dtype, options.epilogue)
        options.check(problem, self.alpha, self.beta)
        # FP64 folds a complex factor into its matrix with no rounding that matters.
        if self.alpha.imag or (self.beta.imag and options.recovery == "fp64"):
            problem.arithmetic = "float64"
        problem.prepared = self.weights._cast if self.weights else None
        problem.symmetric = self.symmetric
        problem.stack = 1 if self.symmetric else stacking.height(problem, options, layouts)
        a, b = self.views["A"], self.views["B"]
        problem.aligned = (  # no kernel reads a host array where it is
            not a.pointer % VECTOR_BYTES or a.device == HOST,
            not b.pointer % VECTOR_BYTES or b.device == HOST,
        )
        return problem

    def _empty(self, layout: Layout) -> View:
        like = self.views["A"]
        array, pointer = self.framework.empty(layout.shape, layout.dtype, like, self.stream)
        return View(pointer, like.device, layout, array)

    def results(self, problem: Problem, epilogue: Graph) -> tuple[View | None, list[View]]:
        """Where the result goes, if it is stored, and new arrays for the extra outputs."""
        out = self.views.get("out")
        if not out and epilogue.result is not None:
            out = self._empty(problem.out)
        return out, [self._empty(problem.layout_of(x)) for x in epilogue.outputs]


# The result (None if it went into out, or is not stored), the extra outputs in order, and a report.
Outcome = tuple[Any, list[Any], Report | None]
