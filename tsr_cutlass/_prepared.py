"""Weights that a plan has copied and cast."""

from typing import NoReturn, Self

from ._arrays import View


class Prepared:
    """A private copy of B with its cast, from `Plan.prepare`. Pass it to `run` in B's place."""

    __slots__ = ("_cast", "_from_host", "_nbytes", "_stream", "_view")

    def __init__(
        self, view: View, nbytes: int, cast: str | None, from_host: bool, stream: int | None = None
    ) -> None:
        self._view, self._nbytes, self._from_host = view, nbytes, from_host
        self._cast = cast  # the kind of cast that follows the copy in memory, if any
        self._stream = stream  # the stream whose memory pool owns the copy, if any

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.layout.shape

    @property
    def dtype(self) -> str:
        return self._view.layout.dtype

    @property
    def nbytes(self) -> int:
        """The memory held: at most 2.5 times B's."""
        return self._nbytes

    def __copy__(self) -> Self:  # it is immutable, and a real copy would keep the old address
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("prepared weights cannot be pickled: save B, and prepare it again")

    def __repr__(self) -> str:
        return f"<Prepared {self.dtype} weights of shape {self.shape}, {self.nbytes} bytes>"
