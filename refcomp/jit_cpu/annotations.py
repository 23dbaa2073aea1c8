"""The loop annotations through which a schedule tunes the machine code. None changes what a loop means."""

PREFETCH = "prefetch"
"""`(*buffer names, step, block)`, for buffers that the loop, or else the nearest code, uses a block of so many bytes at
a time: each iteration also fetches the next `step` bytes of the following block into L2."""
UNROLL_BY = "unroll_by"
"""How many iterations or vectors, of those in `UNROLL_COUNTS`, one pass of the machine's loop runs."""
UNROLL_COUNTS = (2, 4, 8)
