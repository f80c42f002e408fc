"""What a call did with each tile."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ._gemm.bound import TILE

__all__ = ["Report"]


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Host arrays of shape (..., tiles_m, tiles_n), from `Plan.run_with_report`.

    scores: what was compared with tau; NaN where no first pass ran.
    engine: "fp16" for an accepted tile, otherwise "split", "bf16", "fp32", "fp64" or "short".
    unmet: recovered tiles that are promised their engine's accuracy, but not the tolerance.
    """

    scores: np.ndarray
    engine: np.ndarray
    unmet: np.ndarray
    backend: str

    @property
    def recovered(self) -> np.ndarray:
        return np.asarray(self.engine != "fp16")

    @property
    def recovered_fraction(self) -> float:
        return float(self.recovered.mean()) if self.engine.size else 0.0

    @property
    def tile_shape(self) -> tuple[int, int]:
        return TILE, TILE

    def __str__(self) -> str:
        names, counts = np.unique(self.engine, return_counts=True)
        lines = [
            f"{self.recovered.sum()} of {self.engine.size} tiles recovered "
            f"({self.recovered_fraction:.1%}) on the {self.backend} backend",
            "engines: "
            + (", ".join(f"{e} {n}" for e, n in zip(names, counts, strict=True)) or "-"),
        ]
        if (scored := self.scores[~np.isnan(self.scores)]).size:
            lines.append(f"scores: median {np.median(scored):.3g}, worst {scored.max():.3g}")
        if self.unmet.any():
            lines.append(
                f"tiles where tau is tighter than the engine can promise: {self.unmet.sum()}"
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Report: {str(self).splitlines()[0]}>"

    def plot(self, ax: Any = None) -> Any:
        """Draw the score map with the recovered tiles marked, and return the Matplotlib figure."""
        from ._plot import score_map

        return score_map(self.scores, self.engine, ax)
