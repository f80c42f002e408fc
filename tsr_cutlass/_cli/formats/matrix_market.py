"""Matrix Market files, plain or compressed."""

import bz2
import codecs
import gzip
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from . import Arrays, Unfit, dense

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_HEADER = re.compile(rb"(?:\s*+%.*+)*+\s*+.*+")  # the comments, and the line of sizes
_VALUES = {"pattern": 0, "complex": 2}  # numbers in an entry's value. Other fields have one

# Each kind of word, and what an error calls it.
_INDEX = rb"\+?\d++", "an index"
_INTEGER = rb"[-+]?\d++(?:\.0*+)?", "an integer"
_REAL = rb"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|inf(?:inity)?|nan)", "like -1.5e3"


def _open(path: Path, mode: str) -> Any:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode)


def _check_lines(text: bytes, start: int, layout: str, field: str) -> None:
    """SciPy skips what it does not expect on a line: a second value, or the end of 1,5 or 1D+03."""
    value = _INTEGER if "integer" in field else _REAL
    words = [_INDEX] * 2 * (layout == "coordinate") + [value] * _VALUES.get(field, 1)
    entry = rb"[ \t]++".join(pattern for pattern, _ in words)
    valid = re.compile(rb"(?i)(?:\s*+%b[ \t\r]*+\n)*+\s*" % entry).match(text, start)
    if not valid or (end := valid.end()) == len(text):
        return
    line, found = text.count(b"\n", 0, end) + 1, text[end : text.index(b"\n", end)].split()
    for word, (pattern, kind) in zip(found, words, strict=False):
        if not re.fullmatch(pattern, word, re.IGNORECASE):
            shown = word[:40].decode(errors="replace")
            raise Unfit(f"has {shown!r} on line {line}, which is not {kind}")
    raise Unfit(
        f"is damaged on line {line}: its header says {layout} {field}, so the line's count of "
        f"numbers must be {len(words)}, and it is {len(found)}"
    )


def _check_triangle(body: bytes, size: int, symmetry: str) -> None:
    """SciPy fills a dense triangle that was cut short with zeros."""
    needed = size * (size - 1) // 2 + size * (symmetry != "skew-symmetric")
    if (held := sum(1 for _ in re.finditer(rb"\S.*", body))) != needed:
        raise Unfit(f"is damaged: it has {held} entries, and its {symmetry} matrix needs {needed}")


def _check_mirrors(text: bytes, symmetry: str) -> None:
    """SciPy adds each entry to its mirror image, which doubles one that is listed on both sides."""
    general = re.sub(symmetry.encode(), b"general", text, count=1, flags=re.IGNORECASE)
    listed = scipy.sparse.csr_array(scipy.io.mmread(io.BytesIO(general)) != 0)
    if (twice := scipy.sparse.tril(listed.multiply(listed.T), -1)).nnz:
        i, j = twice.row[0] + 1, twice.col[0] + 1
        raise Unfit(
            f"is {symmetry}, but lists both ({i}, {j}) and ({j}, {i}): keep one triangle, or "
            f"change {symmetry} to general on line 1"
        )


def _load(text: bytes) -> np.ndarray:
    rows, columns, _, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(text))
    if not rows:  # SciPy would divide by zero, and crash
        return np.zeros((0, columns))
    if symmetry != "general" and rows != columns:
        raise Unfit(f"is damaged: it is {symmetry}, but has {rows} rows and {columns} columns")
    header = _HEADER.match(text)
    assert header  # mminfo has read it
    _check_lines(text, header.end(), layout, field)
    if symmetry != "general" and layout == "array":
        _check_triangle(text[header.end() :], rows, symmetry)
    text = re.sub(rb"\+(?<=\s\+)", b"", text)  # SciPy refuses a number's leading plus
    matrix = dense(scipy.io.mmread(io.BytesIO(text)))
    if symmetry != "general" and layout == "coordinate":
        _check_mirrors(text, symmetry)
    return matrix


def read(path: Path) -> Arrays:
    with _open(path, "rb") as file:
        # SciPy can crash on a last line that has no newline.
        text = file.read().removeprefix(codecs.BOM_UTF8) + b"\n"
    return [("", lambda: _load(text))]


def write(path: Path, array: np.ndarray) -> None:
    if array.ndim > 2:
        raise Unfit("it holds one matrix, and no batch")
    matrix = array if array.ndim == 2 else array.reshape(-1, 1)
    # Readers parse float64, to which a float32's shortest digits would give another value.
    wide = matrix.astype(np.result_type(matrix, np.float64))
    scipy.io.mmwrite(text := io.BytesIO(), wide, symmetry="general")  # it seeks, which bz2 cannot
    with _open(path, "wb") as file:
        file.write(text.getbuffer())
