"""The routes, which are the ways of computing a product, and the choice among them.

Each route's file has an `offer(query, limit)`, which gives its fastest form with the estimated
seconds. That is None if the route does not apply, and may be None if it cannot beat `limit`.
"""

import math
import operator
from collections.abc import Hashable
from dataclasses import fields

from ..._runtime.layout import round_up
from ..._runtime.target import Target
from .. import stacking
from ..bound import TILE
from ..first_pass.first_pass import Config
from ..options import Options
from ..problem import UNSLICED_SIDE, Problem
from . import direct, first_pass, fused_direct, fused_first_pass, split
from .query import Query, Route, is_large, keeps_limit
from .scored import Scored

__all__ = ["Known", "Route", "choose", "computed"]

ROUTES = direct, fused_direct, split, first_pass, fused_first_pass

Known = dict[Hashable, Route | None]

_MOST_KNOWN = 4096
_all_but_m = operator.attrgetter(*(x.name for x in fields(Problem) if x.init and x.name != "m"))


def choose(
    problem: Problem,
    options: Options,
    target: Target,
    tuned: Config | None = None,
    known: Known | None = None,
) -> Route:
    """`tuned` is the first pass that was measured to be best. It never changes the route's kind.

    `known` remembers earlier choices for the same options, which saves time and changes nothing.
    """
    route = _for_whole_tiles(problem, options, target, {} if known is None else known)
    route = route or fastest(Query.of(problem, options, target))
    if tuned and isinstance(route, first_pass.FirstPass):
        return route.tuned(Query.of(problem, options, target), tuned)
    return route


def fastest(query: Query) -> Route:
    best, limit = None, math.inf
    for route in ROUTES:
        if (offer := route.offer(query, limit)) and offer.seconds < limit:
            limit, best = offer
    assert best
    return best


def computed(route: Route, problem: Problem, options: Options) -> Problem:
    """The problem as that route computes it: itself, or with its short matrices stacked."""
    if isinstance(route, Scored):
        return stacking.for_scoring(problem, options)
    return stacking.stacked(problem)


def _for_whole_tiles(
    problem: Problem, options: Options, target: Target, known: Known
) -> Route | None:
    """Tall products with the same tiles share the route of M rounded up, to save planning time."""
    if problem.m <= UNSLICED_SIDE or problem.symmetric:
        return None
    others = _all_but_m(problem)
    key = target, problem.grid, others
    try:
        return known[key]
    except KeyError:
        most = Problem(round_up(problem.m, TILE), *others)
    route = fastest(Query.of(most, options, target))
    # It must keep the workspace's limit for any M that has these tiles, and split-K fills that.
    least = Problem(most.m - TILE + 1, *others)
    fits = is_large(most) or keeps_limit(route, least, least.workspace_limit)
    if len(known) >= _MOST_KNOWN:
        known.clear()
    return known.setdefault(key, route if fits and not route.divides_k else None)
