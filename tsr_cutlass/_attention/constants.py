"""What the kernels and the NumPy reference share."""

TILE = 64  # queries or keys
WIDTHS = 64, 128  # heads are padded to one of these
WIDTH_STEP = 8

# A row is scaled by a power of two, its unit, so that its largest value is 2^LIFT to 2^(LIFT + 1).
LIFT = 14
LEAST_UNIT = 2.0**-112  # 2^LIFT over this is finite

# Two FP16 parts hold a value to 2^-39 of its row's largest. So this share of that keeps 20 bits.
SMALL = 2.0**-19
LEAST_SHARE = 4  # one value in this many must not be small, in each row and column of a tile
MOST_SMALL = 2  # in a column of a tile, not counting zeros. A mask may hide all its other rows
LARGEST_LOGIT = 2.0**16  # of max|Q|·max|K|·scale. Below it, no small value can spoil a logit

# A key with more than this share of a query's softmax is dominant: see weights.cuh. Past that log
# of the sum, its rounding could make several keys seem so.
DOMINANT = 0.75
LARGEST_LOG_SUM = 2.0**16
