"""What several commands share."""

import argparse
from collections.abc import Sequence


def add_backend(parser: argparse.ArgumentParser, *, numpy: bool) -> None:
    choices = ["auto", "sm90", "sm80"] + ["numpy"] * numpy
    parser.add_argument("--backend", choices=choices, default="auto", help="default: auto")


def print_table(rows: Sequence[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns are aligned left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        )
        print("   ".join(cells).rstrip())
