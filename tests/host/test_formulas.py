"""A function that is replayed from its tapes gives what it gives when it runs."""

import functools
import itertools
import json
import math

import pytest

from tsr_cutlass._model import formulas, sizes
from tsr_cutlass._model.formulas import Formulas

PAIRS = list(itertools.product(range(1, 14), repeat=2))
_doubled = functools.cache(lambda x: [2 * x])

# Each with the most runs that PAIRS may take: two for each way through it.
FUNCTIONS = {
    "arithmetic": (lambda a, b: (-a + 3 * b - 1) // 2 % 7 + (5 - a) * (b << 2 >> 1), 2),
    "reflected": (lambda a, b: 100 // a + 100 % b + 2**a + (1 << b) + sum(divmod(50, a)), 2),
    "floats": (lambda a, b: math.ceil(a / b) + math.floor(1.5 / a) + round(b**0.5) + 0.5 * a, 2),
    "bits": (lambda a, b: (a & b | 4) + abs(a - b).bit_length() + math.prod((a, b, a)), 2),
    "decisions": (lambda a, b: a if a > b else b * 2 if b % 2 else 0, 6),
    "every comparison": (lambda a, b: (a < b) + 2 * (a <= 5) + 4 * (b >= 5) + 8 * (a == b), 24),
    "a division that is guarded": (lambda a, b: a - b and 100 // (a - b), 4),
    "builtin extremes": (lambda a, b: min(a, b) + max(a, 5), 8),
    "our extremes": (lambda a, b: sizes.min(a, b, 9) + sizes.max([a, 5]), 2),
    "the first of equal keys": (lambda a, b: sizes.min((0, 1, 2), key=[a, b, 6].__getitem__), 6),
    "a cache": (lambda a, b: _doubled(a)[0] + b, 27),
    "pins": (lambda a, b: math.sqrt(a) + len([0] * a) + int(f"{a:03d}") + sum(range(a)) + b, 27),
    "what takes only an int": (lambda a, b: len(json.dumps([a])) + b, len(PAIRS) + 1),
}


def replayed(function, runs=None):
    kept = Formulas()

    def placed(inputs, tape):
        if runs is not None:
            runs.append(inputs)
        return tape.place_of(function(*inputs))

    def call(*inputs):
        place, values = kept.evaluate("name", placed, inputs)
        return values[place]

    return call


@pytest.mark.parametrize("compiled_after", [1, math.inf])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_gives_the_same_value(name, compiled_after, monkeypatch):
    monkeypatch.setattr(formulas, "COMPILED_AFTER", compiled_after)
    (function, most_runs), runs = FUNCTIONS[name], []
    call = replayed(function, runs)
    for pair in PAIRS:
        found = call(*pair)
        assert found == function(*pair) and type(found) in (int, float)
    assert len(runs) <= most_runs


def test_an_error_is_raised_as_if_there_were_no_tape_and_spoils_nothing():
    def checked(a, b):
        if a != b:
            raise ValueError(f"{a} is not {b}")
        return 12 // a

    call = replayed(checked, runs := [])
    for n in range(1, 5):
        assert call(n, n) == 12 // n
        with pytest.raises(ValueError, match=f"{n} is not 0"):
            call(n, 0)
        with pytest.raises(ZeroDivisionError):
            call(0, 0)
    runs.clear()
    assert call(6, 6) == 2 and not runs


def test_too_many_branches_are_forgotten(monkeypatch):
    monkeypatch.setattr(formulas, "MOST_BRANCHES", 5)
    call = replayed(lambda a, b: hash(a) + b, runs := [])
    for _ in range(2):
        runs.clear()
        assert all(call(a, b) == a + b for a, b in PAIRS)
        assert 2 * 13 <= len(runs) < len(PAIRS) / 4
