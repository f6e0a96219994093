"""Work that moves elements and computes little: views, indexing and joining."""
