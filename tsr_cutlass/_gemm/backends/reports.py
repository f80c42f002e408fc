"""Turns what a backend recorded for each tile into a Report."""

import numpy as np

from ...report import Report
from .. import recovery
from ..finish import mirror
from ..problem import Problem
from ..routes.choice import Route
from ..routes.direct import Direct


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
        scores, codes, unmet = map(mirror.twin, (scores, codes, unmet))
    names = recovery.names()
    if isinstance(route, Direct) and route.label not in names:
        names = [route.label] * len(names)
    return Report(np.array(scores, np.float64), np.array(names)[codes], unmet, backend)
