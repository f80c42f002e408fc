"""Reads every version of results.json."""

import re
from typing import Any

VERSION = 2

_OLD_NAME = re.compile(r"^default\b")  # version 1's name for tau=2e-3, in columns and in cells


def _renamed(x: Any) -> Any:
    return _OLD_NAME.sub("tau=2e-3", x) if isinstance(x, str) else x


def upgraded(results: Any) -> dict[str, Any]:
    """The same figures, in the present version's form."""
    version = results.get("version") if isinstance(results, dict) else None
    if version == VERSION:
        return results
    if version != 1:
        raise ValueError(f"it has version {version}, and this reads 1 to {VERSION}")
    sections = {
        name: [{_renamed(column): _renamed(x) for column, x in row.items()} for row in rows]
        for name, rows in results["sections"].items()
    }
    return results | {"version": VERSION, "sections": sections}
