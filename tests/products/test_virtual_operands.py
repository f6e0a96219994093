"""Scaled, windowed, routed and procedural operands, against arrays built from their definitions."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import microtorch
from microtorch import contract
from microtorch.autograd import gradcheck, gradgradcheck
from microtorch.contraction import Procedural, Routed, Scaled, Windowed, explain
from products.brute_force import (
    DIFFERENTIABLE,
    SEMIRINGS,
    TROPICAL,
    assert_close,
    brute_force,
    computing,
    first_winners,
    on,
    random_problem,
    values_for,
)

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)

# Each kind takes a shape, and `inner(shape)`, which gives an operand and its array. It returns those two.


def scaled(rng, shape, inner, tensor):
    values, array = inner(shape)
    scales = []
    for _ in range(rng.integers(1, 3)):
        sizes = shape[rng.integers(0, len(shape) + 1) :]
        block = [int(n) for n in rng.integers(1, 4, len(sizes))]
        scale, spread = inner(tuple(-(-n // b) for n, b in zip(sizes, block)))
        array = array * spread[tuple(c // b for c, b in zip(np.indices(sizes), block))]
        scales.append((scale, block))
    return Scaled(values, *scales), np.asarray(array)


def windowed(rng, shape, inner, tensor):
    rank, border = rng.integers(1, 4), rng.choice(["zero", "clamp"])
    source, stored = inner(tuple(int(n) for n in rng.integers(1, 5, rank)))
    steps = rng.choice([0, 0, 1, 1, 2, -1], (rank, len(shape)))
    offsets, divisors = rng.integers(-2, 3, rank), rng.choice([1, 1, 2, 3, 40], rank)
    index = (np.moveaxis(np.indices(shape), 0, -1) @ steps.T + offsets) // divisors
    nearest = index.clip(0, np.array(stored.shape) - 1)
    array = stored[tuple(np.moveaxis(nearest, -1, 0))] * ((index == nearest).all(-1) | (border == "clamp"))
    return Windowed(source, shape, steps.tolist(), offsets.tolist(), divisors.tolist(), border), np.asarray(array)


def routed(rng, shape, inner, tensor):
    rows = rng.integers(min(1, len(shape)), min(2, len(shape)) + 1)
    stack, stored = inner((3, *shape[rows:]))
    routes = np.asarray(rng.integers(0, 3, shape[:rows]))
    return Routed(stack, tensor(routes)), np.asarray(stored[routes])


def procedural(rng, shape, inner, tensor):
    table, stored = inner((5,))
    table = table if isinstance(table, microtorch.Tensor) else table.to_dense()
    weights = rng.integers(0, 4, len(shape)).tolist()

    def function(*arguments):
        return arguments[-1][sum(c * w for c, w in zip(arguments, weights)) % 5]

    array = np.broadcast_to(function(*np.indices(shape), stored), shape)
    return Procedural(function, shape, table, dtype=table.dtype), array


KINDS = [scaled, windowed, routed, procedural]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


def build(rng, kind, shapes, semiring, tensor, variable=None, dtype="float64", whole=True):
    """One operand is of this kind. The others, and what lies behind it, are sometimes of any kind."""

    def operand(shape, kind, depth):
        if kind is None and depth < 2 and rng.random() < 0.15:
            kind = rng.choice(KINDS[1:] if semiring == "boolean" else KINDS)
        if kind is not None:
            return kind(rng, shape, lambda inner: operand(inner, None, depth + 1), tensor)
        array = values_for(rng, shape, semiring, dtype, whole)
        return (variable or tensor)(array), array

    chosen = rng.integers(len(shapes))
    return zip(*[operand(shape, kind if i == chosen else None, 0) for i, shape in enumerate(shapes)])


@each_kind
@settings(max_examples=120)
@given(generators, st.sampled_from(SEMIRINGS), st.integers(1, 3), st.sampled_from([16, 1 << 18]), st.booleans())
def test_random_specs_in_every_semiring(kind, device, rng, semiring, count, block, by_reference):
    semiring = "log" if (kind, semiring) == (scaled, "boolean") else semiring
    spec, shapes = random_problem(rng, count, (0, *[1, 2, 3, 4] * 8), "abcd")
    operands, arrays = build(rng, kind, shapes, semiring, lambda x: on(device, x))
    with computing(block, by_reference):
        assert_close(contract(spec, *operands, semiring=semiring), brute_force(spec, *arrays, semiring=semiring))
    for operand, array in zip(operands, arrays):
        assert_close(operand.to_dense(), array)


@each_kind
@settings(max_examples=12)
@given(generators, st.sampled_from(DIFFERENTIABLE), st.sampled_from(["float32", "float64"]))
def test_pairs_of_many_tiles_and_their_winners(kind, instruction_set, rng, semiring, dtype):
    m, n, k = (int(rng.choice(sizes)) for sizes in ([1, 7, 50], [3, 70], [2, 70, 520]))
    spec, shapes = rng.choice(["ibk,bkj->bij", "ibk,bkj->ji"]), [(m, 2, k), (2, k, n)]
    operands, arrays = build(rng, kind, shapes, semiring, microtorch.from_numpy, dtype=dtype)
    microtorch.set_num_threads(int(rng.choice([1, 1, 1, 2])))
    with computing(1 << 13):
        assert_close(contract(spec, *operands, semiring=semiring), brute_force(spec, *arrays, semiring=semiring), 1e-5)
        if semiring in TROPICAL:
            indices = contract(spec, *operands, semiring=semiring, return_indices=True)[1]
            assert_close(indices, first_winners(spec, *arrays, semiring=semiring), 0)


@each_kind
@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.sampled_from(DIFFERENTIABLE), st.sampled_from([4, 1 << 18]))
def test_gradients_reach_every_tensor(kind, device, seed, semiring, block):
    spec, shapes = ["mk,mkn->mn", "mk,mkn->n"][seed % 2], [(3, 2), (3, 2, 2)]
    variables = []

    def operands(variable):
        rng = np.random.default_rng(seed)
        return next(build(rng, kind, shapes, semiring, lambda x: on(device, x), variable, whole=False))

    def function(*values):
        remaining = iter(values)
        return contract(spec, *operands(lambda _: next(remaining)), semiring=semiring)

    def plain(*values):
        remaining = iter(values)
        return contract(spec, *[x.to_dense() for x in operands(lambda _: next(remaining))], semiring=semiring)

    def derivatives(function):
        first = microtorch.autograd.grad(function(*variables).sin().sum(), variables, create_graph=True)
        return *first, *microtorch.autograd.grad(sum((g * g).sum() for g in first), variables, materialize_grads=True)

    operands(lambda x: variables.append(on(device, x, True)) or variables[-1])
    with computing(block):
        for found, expected in zip(derivatives(function), derivatives(plain), strict=True):
            assert_close(found, expected.numpy(force=True), 1e-9)


@pytest.mark.parametrize("semiring", ["sum_product", "log", "max_plus"])
def test_gradients_match_finite_differences_where_one_tensor_is_behind_another(semiring):
    x, slope = (microtorch.randn(shape, dtype=microtorch.float64, requires_grad=True) for shape in ((2, 4), ()))

    def function(x, slope):
        windows = Windowed.sliding(x, [2], padding=1, border="clamp")
        weights, ramp = Scaled(x, x[:, :2].exp()), Procedural.affine([slope], 1.5, [5])
        chosen = Routed(x, microtorch.tensor([1, 0, 1, 1, 0]))
        return contract("cwk,cn,w,wn->wk", windows, weights, ramp, chosen, semiring=semiring)

    assert gradcheck(function, (x, slope)) and gradgradcheck(function, (x, slope))


@pytest.mark.parametrize("settings", [{}, {"stride": (2, 1), "padding": (1, 3), "dilation": (1, 2)}, {"padding": 20}])
def test_sliding_windows_give_a_convolution(settings):
    x, weight = microtorch.randn(2, 3, 9, 8).double(), microtorch.randn(4, 3, 3, 2).double()
    result = microtorch.einsum("nchwij,ocij->nohw", Windowed.sliding(x, (3, 2), **settings), weight)
    assert_close(result, microtorch.nn.functional.conv2d(x, weight, **settings).numpy())


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "int32", "float8_e4m3fn", "float16", "bfloat16"])
def test_scaled_values_may_be_narrow(name, device):
    if device == "cuda" and name.startswith("float8"):
        pytest.skip("CuPy cannot hold 8-bit floats")
    values = microtorch.randint(-8 * (name != "uint8"), 8, (6, 8)).to(device, getattr(microtorch, name))
    blocks, whole = microtorch.rand(6, 2, device=device, requires_grad=True), microtorch.tensor(0.5, device=device)
    x = microtorch.randn(3, 8, device=device)
    result = contract("mk,nk->mn", x, Scaled(values, blocks, whole))
    expected = x @ (values.float() * blocks.repeat_interleave(4, 1) * 0.5).T
    assert_close(result, expected.numpy(force=True), 1e-5)
    found, wanted = (microtorch.autograd.grad(y.sum(), blocks)[0] for y in (result, expected))
    assert_close(found, wanted.numpy(force=True), 1e-5)


def test_constant_and_affine_values():
    assert contract("ij,jk->ik", Procedural.constant(2, (1, 3)), Procedural.constant(4, (3, 1))).tolist() == [[24]]
    assert Procedural.affine([10, -1], 0.5, (2, 2)).to_dense().tolist() == [[0.5, -0.5], [10.5, 9.5]]
    assert Procedural.affine([1], 2**60 + 1, (2,), dtype=int).to_dense().tolist() == [2**60 + 1, 2**60 + 2]


LARGE = {
    "scaled": (lambda x: Scaled(x[:1].expand(2048, 2048), x[0]), "packed"),
    "windowed": (lambda x: Windowed(x[0], (2048, 2048), [[1, 1]], divisors=2), "packed"),
    "routed": (lambda x: Routed(x, microtorch.arange(2048) % 2), "routed"),
    "procedural": (lambda x: Procedural(lambda i, j, x: x[0][i] * j, (2048, 2048), x), "blocks"),
}


@pytest.mark.parametrize("name", LARGE)
def test_no_kind_is_held_whole(name):
    make, route = LARGE[name]
    x, other = microtorch.ones(2, 2048, requires_grad=name != "scaled"), microtorch.ones(2048, requires_grad=True)
    spec = "i,ij->j" if name == "routed" else "j,ij->i"
    if name == "routed":
        spec, other = "ij,ijk->ik", microtorch.ones(2048, 32, requires_grad=True)
        x = x.reshape(2, 32, 64)
    assert [stage.route for stage in explain(spec, other, make(x)).stages] == [route]
    tracemalloc.start()
    with computing(1 << 15):
        contract(spec, other, make(x)).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2048 * 2048 * 4 / 3


def test_a_tensor_changed_since_the_forward_pass_is_caught():
    scales, x = microtorch.ones(2), microtorch.ones(4, requires_grad=True)
    result = contract("i,i", Scaled(microtorch.ones(4), scales), x)
    scales += 1
    with pytest.raises(RuntimeError, match="inplace"):
        result.backward()


X = microtorch.ones(4, 6)
NEEDS_GRAD = microtorch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("attempt", "kind", "pattern"),
    [
        (lambda: Routed(X, microtorch.tensor([0, 4])), IndexError, "route 4 is out of range for a stack of 4"),
        (lambda: Routed(X, microtorch.tensor([-1])), IndexError, "route -1"),
        (lambda: Routed(X, microtorch.ones(2)), ValueError, "integer routes"),
        (lambda: Scaled(X, microtorch.ones(4)), ValueError, r"scale 0, of shape \(4,\), does not divide"),
        (lambda: Scaled(X, X, microtorch.ones(1, 4, 6)), ValueError, "scale 1"),
        (lambda: Scaled(X, (microtorch.ones(3), [4])), ValueError, r"each block \(4,\)"),
        (lambda: Scaled(X, 2.0), TypeError, "scale 0 must be a Tensor"),
        (lambda: Windowed(X, [3], [[1]]), ValueError, "a row for each"),
        (lambda: Windowed(X, [3], [[1], [1, 1]]), ValueError, "each row of steps"),
        (lambda: Windowed(X, [3], [[1], [1]], divisors=0), ValueError, "divisors"),
        (lambda: Windowed(X, [3], [[1], [1]], border="wrap"), ValueError, "'wrap'"),
        (lambda: Windowed(X, [3], [[2**61], [1]]), ValueError, r"2\*\*62"),
        (lambda: Windowed(X[:0], [3], [[1], [1]]), ValueError, "nothing to read"),
        (lambda: Windowed.sliding(X, [7]), ValueError, "do not fit"),
        (lambda: Procedural(lambda i: X, [3]).to_dense(), RuntimeError, r"gave.*\(4, 6\)"),
        (lambda: Procedural(lambda i: 1.0, [3]).to_dense(), TypeError, "result must be a Tensor"),
        (lambda: Procedural.constant(1j, [3]).to_dense(), TypeError, "values are complex"),
        (lambda: contract("i->", Procedural(lambda i: i * NEEDS_GRAD, [3])), RuntimeError, "as a parameter"),
        (lambda: contract("i->", Procedural(lambda i: 1 - i, [3]), semiring="max_product"), ValueError, "negative"),
        (lambda: contract("ij->", Scaled(X, -X), semiring="max_product"), ValueError, "negative"),
        (lambda: contract("ij->", Scaled(X, X), semiring="boolean"), TypeError, "'boolean' does not take"),
    ],
)
def test_bad_operands_are_named(attempt, kind, pattern):
    with pytest.raises(kind, match=pattern):
        attempt()


@pytest.mark.parametrize("semiring", ["sum_product", "max_plus"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("by_reference", "spec"), [(False, "bik,bkj->bij"), (False, "bik,bjk->ji"), (True, "bik,bkj->j")]
)
def test_affine_operands_are_resolved_while_packing(instruction_set, semiring, dtype, by_reference, spec):
    x, slope = np.random.default_rng(0).standard_normal((2, 9, 70)).astype(dtype), microtorch.tensor(0.25)
    b, i, j = np.indices((2, 70, 70))
    kind = getattr(microtorch, dtype)
    cases = [
        (Procedural.affine([3, slope, -0.25], 1.5, (2, 70, 70), dtype=kind), 3 * b + (i - j) / 4 + 1.5),
        (Procedural.constant(slope, (2, 70, 70), dtype=kind), 0 * b + 0.25),
        (Procedural.constant(0, (2, 70, 70), dtype=kind), 0.0 * b),
    ]
    for operand, array in cases:
        assert explain(spec, microtorch.from_numpy(x), operand).stages[-1].route == "packed"
        with computing(by_reference=by_reference):
            result = contract(spec, microtorch.from_numpy(x), operand, semiring=semiring)
        np.testing.assert_allclose(result.numpy(), brute_force(spec, x, array, semiring=semiring), 1e-4, 1e-3)


def test_a_packed_affine_operand_has_the_values_that_it_shows():
    eye, ones = microtorch.eye(3), microtorch.ones(3)
    cancelling = Procedural.affine([1e8 + 0.1, -1e8], 0, (3, 3))
    assert contract("ij,jk->ik", eye, cancelling).equal(cancelling.to_dense())
    assert contract("ij,jk->ik", eye.double(), cancelling).equal(cancelling.to_dense().double())
    assert (
        contract("i,ij->j", ones, Procedural.constant(-np.inf, (3, 2)), semiring="max_plus").tolist() == [-np.inf] * 2
    )
