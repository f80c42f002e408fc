"""Turns what a backend recorded for each tile into a Report."""

import numpy as np

from ...report import Report
from .. import recovery
from ..problem import Problem
from ..routes import Route
from ..routes.direct import Direct


def mirrored(x: np.ndarray) -> np.ndarray:
    """With its lower triangle copied to the upper."""
    return np.where(np.tri(x.shape[-1], dtype=bool), x, x.mT)


def make_report(
    route: Route,
    problem: Problem,
    backend: str,
    scores: np.ndarray,
    codes: np.ndarray,
    unmet: np.ndarray,
) -> Report:
    if problem.is_complex:  # two real tiles make a complex one, which reports the worse of them
        pairs = np.arange(0, scores.shape[-1], 2)
        scores, codes, unmet = (np.maximum.reduceat(x, pairs, -1) for x in (scores, codes, unmet))
    if problem.symmetric:
        scores, codes, unmet = map(mirrored, (scores, codes, unmet))
    names = recovery.names()
    if isinstance(route, Direct) and route.label not in names:
        names = [route.label] * len(names)
    return Report(np.array(scores, np.float64), np.array(names)[codes], unmet, backend)
