"""The sizes of in_place.cuh, for the kernels that are built on it."""

from ..bound import TILE

THREADS = 256  # that multiply
DEPTH = 32  # of K in a stage
STAGE_BYTES = 4 * DEPTH * (TILE + 4)  # of one operand
PART_BYTES = 2 * DEPTH * TILE


def feed_bytes(parts: int) -> int:
    """The shared memory of in_place_sm80.cuh."""
    return parts * PART_BYTES + 4 * STAGE_BYTES
