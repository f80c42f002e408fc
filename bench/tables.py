"""Results as Markdown."""

from typing import Any

ENGINES = ("fp16", "split", "bf16", "fp32")  # as columns, each holds its share of the tiles
_PERCENT = ("recovered", "share", "parts' share", "extra time", "extra time at most", *ENGINES)


def _cell(column: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "**no**"
    if value is None or isinstance(value, str):
        return value or ""
    if column in _PERCENT:
        return f"{value:.1%}"
    if column.endswith("wrong neighbours"):
        return f"{value:.2%}"
    if column.endswith("slope"):
        return f"{value:+.1e}"
    if column.endswith("error"):
        return f"{value:.1e}"
    if column.endswith("/s") or value >= 1000:
        return f"{value:,.0f}" if column != "size" else str(value)
    return f"{value:.1f}" if column.endswith("µs") else f"{value:.3g}"


def table(rows: list[dict[str, Any]]) -> str:
    columns = [name for name, value in rows[0].items() if not isinstance(value, list)]
    lines = [columns, *([_cell(name, row[name]) for name in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
