"""The least work of each product in run.py: its operations, as float32 ones, and the bytes that it must touch."""

Floor = tuple[float, float]


def product(m: int, k: int, n: int, batch: int = 1, itemsize: int = 4) -> Floor:
    return 2 * batch * m * k * n * itemsize / 4, batch * (m * k + k * n + m * n) * itemsize


def with_gradients(multiplications: int, *elements: int) -> Floor:
    return 6 * multiplications, 8 * sum(elements)


def sparse(entries: int, rows: int, columns: int) -> Floor:
    return 2 * entries * columns, 8 * entries + 8 * rows * columns


def low_bit(m: int, k: int, n: int, bits: int, per_multiplication: float) -> Floor:
    """Without VNNI, a vector of 16-bit products takes two instructions, and one of 4-bit products a little more."""
    return per_multiplication * m * k * n, k * n * bits / 8 + 4 * m * (k + n)


FLOORS: dict[str, Floor] = {
    **{f"gemm/{n}": product(n, n, n) for n in (8, 64, 256, 2048)},
    "gemm/1024-f64": product(1024, 1024, 1024, itemsize=8),
    "gemm/linear": product(128, 784, 256),
    "gemm/weight-grad": product(256, 128, 784),
    "gemm/vector": product(1, 4096, 4096),
    "gemm/skinny": product(16, 2048, 2048),
    "gemm/deep": product(64, 8192, 64),
    "gemm/batch-16": product(16, 16, 16, 512),
    "gemm/batch-heads": product(64, 32, 64, 128),
    "gemm/batch-broadcast": product(64 * 32, 64, 8 * 32),
    "grad/shared-weight": with_gradients(2048 * 128 * 128, 2 * 2048 * 128, 128 * 128),
    "grad/shared-lhs": with_gradients(64 * 128 * 2048, (64 + 128) * 2048, 64 * 128),
    "grad/both-broadcast": with_gradients(2048 * 64 * 256, 2048 * (64 + 256), 64 * 256),
    "sparse/vector": sparse(3_200_000, 200_000, 1),
    "sparse/dense": sparse(800_000, 50_000, 64),
    "sparse/small": sparse(1000, 200, 16),
    "sparse/sparse": (2 * 4000 * 16 * 16, 8 * 4000 * (16 + 200)),
    "sparse/solve": sparse(320_000, 50_000, 8),
    "quant/int8": low_bit(128, 1024, 1024, 8, 2),
    "quant/int4-vector": low_bit(1, 4096, 4096, 5, 1),  # with a float32 scale to each 32 weights
    "quant/int4-batch": low_bit(32, 2048, 2048, 5, 1),
    "contract/attention": product(64, 32, 64, 64),
    "contract/permuted": product(576, 576, 576),
    "contract/chain-small": (2 * (8 * 64 * 4 + 32 * 8 * 4 + 16 * 32 * 4), 4 * (512 + 256 + 512 + 256 + 64)),
    "contract/max-plus": (4 * 512**3, 12 * 512**2),  # an addition and a maximum, each as slow as an FMA
}
