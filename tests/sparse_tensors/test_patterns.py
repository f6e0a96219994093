"""The kernels that sort and compress entries, against NumPy's `unique` and `bincount` in the reference."""

import numpy as np
import pytest

from microtorch.backends import CPU, Backend

REFERENCE = Backend(np, "cpu", None)


@pytest.mark.parametrize("count", [0, 1, 2, 63, 64, 20_000])
@pytest.mark.parametrize("shape", [(1,), (9, 7), (3000, 500), (5, 2**31, 2**29)], ids=str)
def test_entries_are_sorted_and_merged(shape, count):
    rng = np.random.default_rng(count)
    coordinates = tuple(rng.integers(shape, size=(count, len(shape))).T)
    for _ in range(2):  # the second time they are in order
        got, wanted = CPU.sort_entries.prepare(coordinates, shape), REFERENCE.sort_entries(coordinates, shape)
        np.testing.assert_equal(got, wanted)
        coordinates = tuple(got[0])
    assert got[1] is None


@pytest.mark.parametrize(("count", "entries"), [(0, 0), (4, 0), (1, 5), (90, 30), (700, 20_000)])
def test_row_numbers_and_pointers_invert_each_other(count, entries):
    numbers = np.sort(np.random.default_rng(0).integers(count or 1, size=entries))
    rows = CPU.compress(numbers, np.arange(entries), count, entries)
    np.testing.assert_array_equal(rows.pointers, REFERENCE.row_pointers(numbers, count), strict=True)
    np.testing.assert_array_equal(CPU.row_numbers(rows), numbers, strict=True)


@pytest.mark.parametrize("wrong", [-1, 3])
def test_a_row_out_of_range_is_declined(wrong):
    assert CPU.row_pointers.prepare(np.array([0, wrong]), 3).run() is None
