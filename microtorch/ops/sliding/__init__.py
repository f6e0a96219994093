"""Windows that slide over planes: convolution, pooling and resizing."""
