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

from . import Arrays, Unfit, dense

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_COMMENTS = rb"(?:\s*+%.*+)*+"
_INTEGER = rb"[-+]?\d++(?:\.0*+)?"
_REAL = rb"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|inf(?:inity)?|nan)"


def _open(path: Path, mode: str) -> Any:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode)


def _check_numbers(text: bytes, field: str) -> None:
    """SciPy skips the rest of a line that it cannot parse, so it reads 1,5 and 1D+03 as 1."""
    number, kind = (_INTEGER, "an integer") if "integer" in field else (_REAL, "like -1.5e3")
    valid = re.match(rb"(?i)%b(?:\s++%b(?!\S))*+\s*" % (_COMMENTS, number), text)
    if valid and (end := valid.end()) < len(text):
        line, word = text.count(b"\n", 0, end) + 1, text[end : end + 40].split()[0]
        raise Unfit(f"has {word.decode(errors='replace')!r} on line {line}, which is not {kind}")


def read(path: Path) -> Arrays:
    with _open(path, "rb") as file:
        # SciPy can crash on a last line that has no newline.
        text = file.read().removeprefix(codecs.BOM_UTF8) + b"\n"
    rows, columns, _, _, field, _ = scipy.io.mminfo(io.BytesIO(text))
    if not rows:  # SciPy would divide by zero, and crash
        return [("", lambda: np.zeros((0, columns)))]
    _check_numbers(text, field)
    return [("", lambda: dense(scipy.io.mmread(io.BytesIO(text))))]


def write(path: Path, array: np.ndarray) -> None:
    if array.ndim > 2:
        raise Unfit("it holds one matrix, and no batch")
    matrix = array if array.ndim == 2 else array.reshape(-1, 1)
    # Readers parse float64, to which a float32's shortest digits would give another value.
    wide = matrix.astype(np.result_type(matrix, np.float64))
    scipy.io.mmwrite(text := io.BytesIO(), wide, symmetry="general")  # it seeks, which bz2 cannot
    with _open(path, "wb") as file:
        file.write(text.getbuffer())
