"""How `splice` is told what to copy."""

# For each axis, the runs of slices that follow one another in the result. A run is the position of its first slice in
# the source, a count, and a step of 1, -1 or, to repeat one slice, 0.
Runs = tuple[tuple[tuple[int, int, int], ...], ...]
