"""A plan's settings, checked and traced."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._runtime import dtypes
from ..epilogues._graph import Graph
from ..epilogues._tracer import trace_epilogue, trace_score
from ..errors import EpilogueError
from .problem import Problem

FP16_TAU = 2e-3  # twice the first pass's bound on Gaussian data, so ordinary tiles are accepted
SCORES = ("error", "instability")
RECOVERIES = ("auto", "fp32", "fp64")
BACKENDS = ("auto", "sm90", "sm80", "numpy")


@dataclass(frozen=True)
class Options:
    tau: float
    atol: float
    score: str | Graph
    recovery: str
    epilogue: Graph
    out_dtype: str | None
    backend: str
    # Run a first pass even where another route is faster, so that the report has scores.
    always_scores: bool = False

    @property
    def recovers_all(self) -> bool:
        """No tile can be accepted, so the first pass is skipped."""
        return self.tau == 0 and self.atol == 0

    @property
    def accepts_all(self) -> bool:
        return math.isinf(self.tau)

    @property
    def has_tolerance(self) -> bool:
        """Whether tau and atol state an error that some engine could meet."""
        return self.score == "error" and not self.recovers_all

    @property
    def checks_accepted(self) -> bool:
        """Whether accepted tiles are promised an error bound for each entry."""
        return self.score == "error" and not self.accepts_all

    @property
    def may_mirror(self) -> bool:
        """An epilogue need not be symmetric, nor a custom score, which sees a tile's place."""
        return self.epilogue.is_identity and isinstance(self.score, str)

    @property
    def stochastic(self) -> bool:
        return self.score != "instability"

    @property
    def cast_mode(self) -> str:
        return "split" if self.recovers_all else "stochastic" if self.stochastic else "nearest"

    def may_use_fp64(self, real: str) -> bool:
        return self.recovery == "fp64" or real == "float64"

    def atol_for(self, problem: Problem) -> float:
        """Per real entry, of which a complex one has two."""
        return self.atol / math.sqrt(2) if problem.is_complex else self.atol

    def check(self, problem: Problem, alpha: complex, beta: complex) -> None:
        """Refuse what these settings cannot do for this problem."""
        if problem.is_complex and not self.epilogue.is_identity:
            raise EpilogueError("epilogues are real, but the operands are complex: drop epilogue=")
        for name, value in ("alpha", alpha), ("beta", beta):
            if value.imag and not problem.is_complex:
                raise TypeError(f"{name} is {value} but the operands are real: make one complex")
            size = abs(value)
            if problem.real == "float32" and (
                0 < size < 2.0**-126 or 3.4028235e38 < size < math.inf
            ):
                raise ValueError(f"{name} is {value}, outside FP32's range: use float64 operands")


def tolerance(name: str, value: Any) -> float:
    if shape := getattr(value, "shape", ()):
        raise TypeError(f"{name} must be a real number, not an array of shape {tuple(shape)}")
    if isinstance(value, str | bytes | bool | complex) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be zero or positive, not {value}")
    return float(value)


def check_addend(C: Any, beta: complex) -> None:
    if C is None and beta:
        raise ValueError(f"beta is {beta} but there is no C: pass C, or drop beta")
    if isinstance(C, int | float):  # most likely a tau in the wrong place
        raise TypeError(f"C must be an array, not the number {C}: if that is tau, give it by name")


def _choice(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def parse(
    tau: float | None,
    atol: float,
    score: str | Callable[..., Any],
    recovery: str,
    epilogue: Callable[..., Any] | None,
    out_dtype: object,
    backend: str,
) -> Options:
    scorer = trace_score(score) if callable(score) else _choice("score", score, SCORES)
    if scorer == "instability" and tau is None:
        raise ValueError(
            'score="instability" needs tau: a threshold on |A panel|*|B panel|/|tile|, which is '
            "never below 1 and is about sqrt(K) on Gaussian data"
        )
    if tau is None:  # a custom score needs a threshold to judge by
        tau = 0.0 if scorer == "error" else FP16_TAU
    atol = tolerance("atol", atol)
    if atol and scorer != "error":
        raise ValueError('atol belongs to score="error": with another score, drop it')
    if out_dtype is not None:
        out_dtype = _choice("out_dtype", dtypes.name_of(out_dtype), dtypes.OUT_DTYPES)
    graph = trace_epilogue(epilogue)
    if out_dtype and graph.result is None:
        raise EpilogueError("the epilogue stores no result, so out_dtype has no use: drop it")
    return Options(
        tolerance("tau", tau),
        atol,
        scorer,
        _choice("recovery", recovery, RECOVERIES),
        graph,
        out_dtype,
        _choice("backend", backend, BACKENDS),
    )
