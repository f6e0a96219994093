"""Random sparse operands in every layout, each with its dense twin."""

import numpy as np

import microtorch

COMPRESSED = ["csr", "csc", "bsr", "bsc"]
SPARSE = [*COMPRESSED, "coo"]
LAYOUTS = ["dense", *SPARSE]
DTYPES = ["float32", "float64", "complex64", "complex128"]


def normal(rng, shape, dtype="float64"):
    values = rng.standard_normal(shape)
    return np.asarray(values + 1j * rng.standard_normal(shape) if "complex" in dtype else values).astype(dtype)


def thinned(rng, shape, dtype="float64", density=0.4):
    return normal(rng, shape, dtype) * (rng.random(shape) < density)


def stored(array, layout, block=None, index_dtype=microtorch.int64, device="cpu"):
    """An array as a tensor in this layout. By default, blocks are as near to (2, 3) as its shape allows."""
    tensor = microtorch.tensor(array, device=device)
    if layout == "dense":
        return tensor
    if layout == "coo":
        return tensor.to_sparse()
    block = block or tuple(size if n % size == 0 else 1 for n, size in zip(array.shape, (2, 3)))
    kind = getattr(microtorch, f"sparse_{layout}")
    tensor = tensor.to_sparse(layout=kind, blocksize=block if layout[0] == "b" else None)
    indices = (part.to(index_dtype) for part in index_tensors(tensor))
    return microtorch.sparse_compressed_tensor(*indices, tensor.values(), array.shape, layout=kind)


def index_tensors(tensor):
    if tensor.layout is microtorch.sparse_coo:
        return [tensor.indices()]
    if tensor.layout in (microtorch.sparse_csr, microtorch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices()]
    return [tensor.ccol_indices(), tensor.row_indices()]


def with_values(tensor, values):
    """A tensor with this one's pattern, made by the public constructors."""
    if tensor.layout is microtorch.strided:
        return values
    if tensor.layout is microtorch.sparse_coo:
        return microtorch.sparse_coo_tensor(tensor.indices(), values, tensor.shape)
    return microtorch.sparse_compressed_tensor(*index_tensors(tensor), values, tensor.shape, layout=tensor.layout)


def dense(tensor):
    return tensor.detach().to_dense().numpy(force=True)


def assert_close(tensor, expected):
    tolerance = 2e-5 if tensor.dtype in (microtorch.float32, microtorch.complex64) else 1e-12
    assert tensor.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(dense(tensor), expected, rtol=tolerance, atol=tolerance * scale)


def assert_canonical(tensor):
    pointers, indices = (part.numpy(force=True) for part in index_tensors(tensor))
    assert pointers[0] == 0 and pointers[-1] == len(indices) == len(tensor.values())
    assert all((np.diff(row) > 0).all() for row in np.split(indices, pointers[1:-1]))
