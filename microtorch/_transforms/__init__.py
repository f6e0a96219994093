"""What `func` and `autograd` are built on: batching and forward mode, as tables on the seam, and reverse mode."""

from microtorch._transforms import batched_layers, batched_moves, tangent_rules
