"""The claims of the TSR-GEMM paper's abstract, each beside a measurement on this GPU."""

from collections.abc import Iterator

import numpy as np

from tsr_cutlass import Plan

from .. import inputs
from ..candidates import ours
from ..inputs import Reference
from ..replays import race
from ..timing import Row
from .sweeps import first_pass


def _row(claim: str, setting: str, measured: str, holds: bool) -> Row:
    return {"claim": claim, "setting": setting, "measured": measured, "reproduces": bool(holds)}


def claims() -> Iterator[Row]:
    references = [Reference(*inputs.gaussian(n)) for n in (512, 1024, 2048, 4096)]
    for recovery in "fp32", "auto", "fp64":
        plan = Plan(0, recovery=recovery)
        errors = [x.check(plan.run(x.a, x.b), 0) for x in references]
        yield _row(
            "error of 5.4e-8 at full recovery",
            f'gaussian, 512³ to 4096³, recovery="{recovery}"',
            f"{min(errors):.1e} to {max(errors):.1e}",
            max(errors) <= 5.4e-8,
        )

    planted = Reference(*inputs.planted(4096))
    for name, reference in ("gaussian", references[-1]), ("planted", planted):
        scores, _ = first_pass(reference, "instability")
        low, tau, high = np.quantile(scores, [0.05, 0.3, 0.95])
        plans = {x: Plan(tau, score="instability", recovery=x) for x in ("fp32", "auto")}
        plans["none"] = Plan(np.inf, score="instability")
        timings = race({key: ours(reference, plan) for key, plan in plans.items()})
        fp16, setting = timings.pop("none"), f"{name}, 4096³"
        gain = fp16.error / timings["fp32"].error
        yield _row("8 times less error at 70% recovery", setting, f"{gain:.1f} times", gain >= 8)
        for recovery, timing in timings.items():
            loss = 1 - fp16.seconds / timing.seconds
            yield _row(
                "12% less throughput at 70% recovery",
                f'{setting}, recovery="{recovery}"',
                f"{loss:.0%} less",
                loss <= 0.12,
            )
        middle = np.quantile(scores, 0.8)
        yield _row(
            "a smooth frontier over tau",
            setting,
            f"recovery goes from 95% to 20% as tau grows by {middle / low - 1:.1%}, "
            f"and to 5% by a factor of {high / low:.3g}",
            middle / low >= 1.5,
        )
