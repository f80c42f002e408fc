"""Runs cases, and counts what they break."""

import collections
from random import Random

import numpy as np
import torch

from tsr_cutlass import Plan, Report

from .draw import Case, restride
from .measure import Measured, measure

# Times the tile's floor, as docs/reference/accuracy.md allows. There is no allowance per entry.
_ALLOWANCES = {"split": 1.2}
_MOST_LINES = 20


def _soil_the_pool() -> None:
    """So that a read of unwritten workspace changes the result."""
    sizes = 1 << 19, 1 << 20, 1 << 23, 1 << 26, 1 << 28
    for block in [torch.empty(n, dtype=torch.uint8, device="cuda") for n in sizes]:
        block.fill_(255)


class Tally:
    def __init__(self) -> None:
        self.cases = self.failed_cases = self.excused = 0
        self.tiles: collections.Counter[str] = collections.Counter()  # by engine
        self.failures: collections.Counter[str] = collections.Counter()  # tiles, by kind
        self.worst: dict[tuple[str, str], tuple[float, int]] = {}  # a ratio, and its case

    def run(self, number: int, case: Case) -> None:
        plan = Plan(**case.settings)
        operands = case.a, plan.prepare(case.b) if case.prepare else case.b, case.c
        d, report = plan.run_with_report(*operands, alpha=case.alpha, beta=case.beta)
        again = restride(Random(number), torch.empty_like(d), ("rows", "padded"))
        if d.is_cuda:
            _soil_the_pool()
        plan.run(*operands, alpha=case.alpha, beta=case.beta, out=again)
        with np.errstate(all="ignore"):
            measured = measure(case, d, again, report.recovered)
            self._judge(number, case, measured, report, d.dtype == torch.float64)

    def _judge(self, number: int, case: Case, x: Measured, report: Report, wide: bool) -> None:
        tolerance = case.settings["tau"] * x.norm + case.settings["atol"] * np.sqrt(x.entries)
        excess = np.where(x.error == 0, 0, x.error / np.maximum(tolerance, x.floor))
        allowance = np.ones(excess.shape)
        for engine in map(str, np.unique(report.engine)):
            own = report.engine == engine
            allowance[own] = _ALLOWANCES.get(engine, 1)
            self.tiles[engine] += int(own.sum())
            for what, ratios in ("tile", excess), ("entry", x.entry_excess):
                earlier = self.worst.get((engine, what), (0, number))
                self.worst[engine, what] = max(earlier, (float(ratios[own].max()), number))
        over, excusable = ~(excess <= 1), x.error <= allowance * x.floor
        self.cases += 1
        self.excused += int((over & excusable).sum())
        # A float64 reference cannot tell whether a float64 result meets a tolerance near zero.
        claimed = report.recovered & ~report.unmet & (not wide)
        faults = {
            "broken": over & ~excusable,
            "with a broken entry": ~(x.entry_excess <= 1),
            "with a misplaced inf or NaN": x.misplaced > 0,
            "that do not repeat": x.unrepeated > 0,
            "not symmetric": x.asymmetric > 0,
            "where equal rows differ": x.unlike_its_copy > 0,
            "wrongly reported as met": claimed & (x.error > tolerance),
        }
        if found := {kind: tiles for kind, tiles in faults.items() if tiles.any()}:
            self.failures.update({kind: int(tiles.sum()) for kind, tiles in found.items()})
            kinds = ", ".join(
                f"{tiles.sum()} tiles {kind} ({' '.join(np.unique(report.engine[tiles]))})"
                for kind, tiles in found.items()
            )
            worst = f"worst tile {excess.max():.3g}, entry {x.entry_excess.max():.3g}"
            self.fail(number, f"{kinds}; {worst} | {case.text}")

    def fail(self, number: int, text: str) -> None:
        self.failed_cases += 1
        if self.failed_cases <= _MOST_LINES:
            print(f"FAILED case {number}: {text}", flush=True)

    def __str__(self) -> str:
        lines = [
            f"{self.cases} cases, {self.failed_cases} failed; {self.tiles.total()} tiles, "
            f"{self.excused} of them within only their engine's allowance"
        ]
        for engine, tiles in sorted(self.tiles.items()):
            worst = (
                "{} {:.3g} (case {})".format(what, *self.worst[engine, what])
                for what in ("tile", "entry")
            )
            lines.append(f"  {engine}: {tiles} tiles, worst error over promise: {', '.join(worst)}")
        return "\n".join(lines + [f"  {n} tiles {kind}" for kind, n in self.failures.items()])
