"""The constants of the error bound, shared by the NumPy backend and the kernels.

docs/design/bound.md derives the bound. Every upper-case number here is also a C++ constant.
"""

from .._runtime.target import HOPPER, Target

TILE = 128  # the promise holds per TILE x TILE block of the result
SHORT_K = 32  # up to this depth a product is bound by memory, so FP32 costs nothing more

# Scaling. A row's scale is a power of four, kept as its square root: the root of any FP32 row's
# scale is itself a normal FP32 number, and x * root * root cannot overflow on the way.
SAMPLES, SAMPLE_RUN = 64, 8  # a row's scale is guessed from this many values, in runs spread over K
GUESS_EXPONENT = 9  # the sample's maximum lands in [2^7, 2^9), which leaves room for outliers
WIDE_BINADES = 14  # if its level is this far below that maximum, the guess leaves no such room
UNEVEN_BINADES = 9  # and if this far, the first pass checks its own sums for underflow
SCALED_EXPONENT = 15  # where a guess overflows, the row's maximum lands in [2^13, 2^15)
HALF_MAX = 65504.0
# First pass: rows this close to the panel's largest root are stored with that root. Every row is
# rounded as if its root were this much larger, so that its neighbours change none of its bits.
SHARED_ROOT = 4.0
NONZERO = 2.0**-60  # added to a non-zero column's sums, so underflow never looks like a true zero

# Stochastic rounding. A row's dither is keyed by its sample, so equal rows round alike, in A or B.
SEED = 0x243F6A88
KEYED_BITS = 0x80FFFFFF  # a sample's sign and fraction, and the last bit of its exponent
HASH_FIRST = 0x7FEB352D  # the multipliers of Chris Wellons's lowbias32 hash
HASH_SECOND = 0x846CA68B
DOMINANT_SIGMAS = 3.0  # where one entry dominates a tile, its error does not average out
# What a value loses that is too small for the dither, in units of the scale of its row's maximum.
UNDITHERED = 2.0**-25

# Accumulation. Tensor Cores truncate at each instruction.
SEGMENT = 512  # the longest depth between two checkpoints of the accumulator
MMA_DEPTH = 16  # depth of one instruction
# What one instruction can lose, relative to its largest addend. Hopper cuts each of the 16 products
# to 25 bits below that, and then drops two more bits of their sum.
TRUNCATION = (MMA_DEPTH + 3) * 2.0**-25
# A running sum is within the nearer checkpoint plus the products in between. So a product counts in
# up to half of its segment's instructions. These are that share's root mean square and deviation.
MEAN_REACH = 0.3
REACH_DEVIATION = 0.15
WORST_REACH = (MEAN_REACH**2 + REACH_DEVIATION**2) ** 0.5  # where only a sum of squares is known

OUTPUT_ROUNDING = 2.0**-22  # rounding alpha, beta and alpha*P + beta*C, relative to |alpha*P| + |D|
SUBNORMAL = 2.0**-149  # FP32's smallest step, which no relative term covers
NARROWING = 2.0**-23  # float64 operands reach the Tensor Cores through FP32

# Error bounds, relative to |alpha|*|A|*|B| + |beta*C|. Each engine has its own too.
USUAL_BOUND = 2.0**-20  # of a tile, which assert_close judges by. The worst case is twice this
FP64_BOUND = 2.0**-46  # for float64 results
FP32_ROUNDING = 2.0**-24  # storing an FP64 sum as float32
ACCEPTED_ENTRY_BOUND = 2.0**-8
RECOVERED_ENTRY_BOUND = 2.0**-15
ENTRY_BOUND_DEPTH = 32768  # past this K, a recovered entry's bound grows in proportion

# The first pass's underflow check. A scaled value is tiny if its error is no longer relative.
CAST_ROUNDING = 2.0**-9  # of a product of two other values, each rounded by less than 2^-10
FP16_TINY, FP16_STEP = 2.0**-14, 2.0**-24  # subnormal, and what the dither can add to it
LEVEL_BINADES = 2  # a row's level lies this far below the geometric mean of its sample

# The split engine's underflow check, on scaled values.
SPLIT_TINY, SPLIT_STEP = 2.0**-2, 2.0**-25  # its low part may be subnormal, and errs by this much
SPLIT_TINIER = 2.0**-7  # above this, that step is within 2^-18 of the value
NORM_SHARE = 2.0**-22  # of the norm of |A|*|B|, that the tiny values' errors may take
ENTRY_SHARE = 2.0**-16  # of an entry's, that the tinier ones' may
LARGE_VALUE = 2.0**8  # nearly all of an ordinary dense row reaches this
EXACT_WHOLE = 2.0**24  # FP32 holds every whole number up to this


def truncation(target: Target) -> float:
    """What one Tensor Core instruction can lose. Ampere and Ada keep one bit fewer."""
    return TRUNCATION * (2 if target.capability < HOPPER else 1)
