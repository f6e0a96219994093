"""The types that ops and every backend share, by family."""
