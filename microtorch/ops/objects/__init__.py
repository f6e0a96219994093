"""A tensor as a Python object."""
