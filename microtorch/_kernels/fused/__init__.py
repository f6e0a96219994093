"""Products with an epilogue, and low-bit operands."""
