"""The function transforms: their arguments, their nesting, and what they refuse. The op table checks each op."""

import collections
import copy
import itertools

import numpy as np
import pytest

import microtorch as mt
from microtorch import func, nn
from microtorch.autograd import Function, GradcheckError, forward_ad, functional, gradcheck, gradgradcheck
from microtorch.core.seam import Transform
from microtorch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from microtorch.nn import functional as F
from microtorch.utils.checkpoint import checkpoint

Pair = collections.namedtuple("Pair", "first second")


def randn(*shape, library=mt, seed=0):
    return library.tensor(np.random.default_rng([seed, *shape]).standard_normal(shape))


def flat(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    return [x for part in tree for x in flat(part)] if isinstance(tree, tuple | list) else [tree]


def assert_same(found, expected, tolerance=1e-9):
    for a, b in zip(flat(found), flat(expected), strict=True):
        assert tuple(a.shape) == tuple(b.shape)
        np.testing.assert_allclose(a.numpy(force=True), b.numpy(force=True), tolerance, tolerance)


def calls_of(work):
    keys = []
    with Transform({}, lambda primitive, *arguments: keys.append(primitive.key) or primitive(*arguments)):
        work()
    return keys


def test_vmap_takes_nested_arguments_and_results():
    a, b, shared = randn(3, 4), randn(4, 3, seed=1), randn(4, seed=2)

    def function(tree, scale, *, shift):
        return Pair({"sum": tree["a"] + tree["b"][0] * scale + shift}, [tree["b"][1], "text"])

    in_dims, out_dims = ({"b": [-1, None], "a": 0}, None), (1, None)
    found = vmap(function, in_dims, out_dims)({"a": a, "b": [b, shared]}, 2, shift=shared)
    assert type(found) is Pair and found.second[0] is shared and found.second[1] == "text"
    assert_same(found.first["sum"], (a + 2 * b.T + shared).T)
    assert_same(vmap(lambda _: shared)(a), shared.expand(3, 4))
    assert_same(mt.vmap(mt.vmap(mt.dot, (None, 0)), (0, None))(a, b.T), a @ b)


@pytest.mark.parametrize("size", [0, 1, 5])
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_vmap_takes_any_size_in_any_chunks(size, chunk_size):
    x, weight = randn(3, size), randn(2, 3)
    found = vmap(lambda x: (F.linear(x, weight).softmax(0), x.median()), 1, (1, 0), chunk_size=chunk_size)(x)
    assert_same(found, ((weight @ x).softmax(0), x.median(0).values))
    assert vmap(grad(lambda x: curved(x).sum()), 1, chunk_size=chunk_size)(x).shape == (size, 3)


@pytest.mark.parametrize(
    ("work", "kind", "pattern"),
    [
        (lambda x: vmap(lambda x: x.sum().item())(x), RuntimeError, "cannot become a Python number"),
        (lambda x: vmap(lambda x: x if x.sum() > 0 else -x)(x), RuntimeError, "decide an `if`"),
        (lambda x: vmap(lambda x: x.numpy())(x), RuntimeError, "or an array"),
        (lambda x: vmap(lambda x: x[x > 0])(x), RuntimeError, "shape cannot depend"),
        (lambda x: vmap(lambda x: mt.zeros(3).add_(x))(x), RuntimeError, "add_: .* all of them share"),
        (lambda x: vmap(F.dropout)(x), RuntimeError, "dropout: .* randomness='same' or 'different'"),
        (lambda x: vmap(mt.bernoulli, randomness="same")(x.sigmoid()), RuntimeError, "distribution cannot differ"),
        (lambda x: vmap(mt.neg, randomness="other"), RuntimeError, "randomness must be"),
        (lambda x: vmap(mt.neg, chunk_size=0), ValueError, "chunk_size"),
        (lambda x: vmap(mt.add)(x, x.T), ValueError, r"sizes \[2, 3\]"),
        (lambda x: vmap(mt.add)(x, 1), ValueError, "type int"),
        (lambda x: vmap(mt.add, (0,))(x, x), ValueError, "structure of in_dims"),
        (lambda x: vmap(mt.neg, 2)(x), ValueError, "no dimension of"),
        (lambda x: vmap(mt.neg, (None,))(x), ValueError, "some tensors to map over"),
        (lambda x: vmap(mt.neg, out_dims=None)(x), ValueError, "differs among the samples"),
        (lambda x: vmap(lambda x: 1.0)(x), ValueError, "expected a Tensor as a result"),
        (lambda x: vmap(lambda x: x @ x[:2])(x), RuntimeError, "MatMul"),
        (lambda x: vmap(lambda y: (y * x.requires_grad_()).sum().backward())(x + 0), RuntimeError, "use func.grad"),
        (lambda x: vmap(nn.BatchNorm1d(1).double())(x[..., None]), RuntimeError, "batch_norm: .* map over it too"),
        (lambda x: grad(mt.neg)(x), RuntimeError, "must return a real scalar"),
        (lambda x: grad(mt.sum)(x.long()), RuntimeError, "floating-point or complex inputs"),
        (lambda x: grad(mt.sum, 1)(x), RuntimeError, "argnums=1 must name"),
        (lambda x: grad(mt.sum, (0, -1))(x), RuntimeError, "twice"),
        (lambda x: grad(mt.sum, has_aux=True)(x), RuntimeError, "must return a pair"),
        (lambda x: grad(lambda x: x[0].mul_(2).sum())(x), RuntimeError, "cannot be changed in place"),
        (lambda x: vjp(mt.neg, x)[1](x[0]), RuntimeError, "cotangents must be shaped like"),
        (lambda x: jvp(mt.neg, x, x), RuntimeError, "primals must be a tuple"),
        (lambda x: jvp(mt.add, (x, x), (x,)), RuntimeError, "structure of the tangents"),
        (lambda x: jvp(mt.ones_like, (x,), (x,), strict=True), RuntimeError, "independent"),
        (lambda x: jacrev(lambda x: x * 1j)(x), RuntimeError, "expected real"),
        (lambda x: forward_ad.make_dual(x, x), RuntimeError, "no level"),
    ],
)
def test_what_cannot_work_says_why_and_leaves_nothing_entered(work, kind, pattern):
    with pytest.raises(kind, match=pattern):
        work(randn(2, 3))
    assert mt.is_grad_enabled() and mt.rand(1).item() < 1
    assert forward_ad.enter_dual_level() == 0
    forward_ad.exit_dual_level()


def test_a_sample_that_escapes_its_vmap_is_refused():
    kept = []
    vmap(lambda x: kept.append(x) or x)(mt.eye(2))
    assert repr(kept[0]).startswith("each slice of tensor([[1., 0.],")
    for use in (mt.neg, mt.Tensor.tolist, mt.Tensor.numpy, vmap(lambda x: x + kept[0])):
        with pytest.raises(RuntimeError, match="outside the vmap"):
            use(kept[0])


DRAWS = [
    lambda x: mt.rand(64),
    lambda x: mt.randn_like(x),
    lambda x: mt.randperm(64),
    lambda x: F.dropout(x),
    lambda x: mt.poisson(mt.ones(64)),
    lambda x: mt.distributions.Gamma(mt.ones(64), x).rsample(),
    lambda x: x.clone().normal_(),
    lambda x: x.new_empty(64).bernoulli_(0.5),
    lambda x: F.scaled_dot_product_attention(*[x.view(64, 1)] * 3, dropout_p=0.5),
]


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("chunk_size", [None, 1])
def test_randomness_is_the_same_or_different(draw, chunk_size):
    same, different = (
        vmap(draw, randomness=how, chunk_size=chunk_size)(mt.ones(2, 64)) for how in ("same", "different")
    )
    assert same[0].equal(same[1]) and not different[0].equal(different[1])


def test_a_jacobian_in_chunks_never_holds_all_its_unit_vectors():
    weight, sizes = randn(100, 2), []

    def measure(primitive, *arguments):
        result = primitive(*arguments)
        sizes.extend(x.numel() for x in flat(result) if isinstance(x, mt.Tensor))
        return result

    with Transform({}, measure):
        found = jacrev(lambda x: weight @ x, chunk_size=10)(randn(2))
    assert found.equal(weight) and max(sizes) == 10 * 100


def test_each_sample_draws_from_its_own_distribution():
    p = mt.tensor([[0.0, 1], [1, 0]])
    assert vmap(mt.bernoulli, randomness="different")(p).equal(p)
    assert vmap(lambda p: mt.multinomial(p, 1), randomness="different")(p).tolist() == [[1], [0]]


def curved(x):
    """It saves results and inputs, has fused gradients, and writes in place, through views and by index."""
    y = x.new_zeros(2, 3)
    row = y[1]
    y[0] = x.tanh()
    row.add_(x.softmax(0)).mul_(x)
    y[:, [0, 2]] = y[:, [2, 0]].exp() * x.max(0).values
    y = y.clone().unsqueeze_(0).sigmoid_()
    return (F.layer_norm(y, (3,)) * y).sum((0, 1)) + row * x.detach().sign()


def difference(function):
    return lambda x: (function(x + 1e-4 * x.new_ones(3)) - function(x - 1e-4 * x.new_ones(3))) / 2e-4


# Each maps a function of a vector to the derivative along a vector of ones, or to itself.
STEPS = {
    "jvp": lambda f: lambda x: jvp(f, (x,), (mt.ones(3, dtype=x.dtype),))[1],
    "jacfwd": lambda f: lambda x: jacfwd(f)(x).sum(1),
    "jacrev": lambda f: lambda x: jacrev(f)(x).sum(1),
    "grad": lambda f: lambda x: mt.stack([grad(lambda x, i=i: f(x)[i])(x).sum() for i in range(3)]),
    "linearize": lambda f: lambda x: func.linearize(f, x)[1](mt.ones(3, dtype=x.dtype)),
    "vmap": lambda f: lambda x: vmap(f, 1)(mt.stack([x + 1, x], 1))[1],
}
NESTINGS = [*itertools.product(STEPS, repeat=2), *itertools.product(("jvp", "jacrev", "vmap"), repeat=3)]


def check_nesting(function, names):
    """The outermost step is compared with finite differences of the others, and so is an ordinary backward pass."""
    for name in names[:-1]:
        function = STEPS[name](function)
    whole, x = STEPS[names[-1]](function), randn(3)
    found = whole(x)
    assert not found.requires_grad
    assert_same(found, (function if names[-1] == "vmap" else difference(function))(x), 1e-5)
    whole(leaf := x.clone().requires_grad_()).sum().backward()
    assert_same(leaf.grad.sum(), difference(whole)(x).sum(), 1e-5)


@pytest.mark.parametrize("names", NESTINGS, ids="-".join)
def test_transforms_nest_in_any_order(names):
    check_nesting(curved, names)


@pytest.mark.filterwarnings("error")  # or a captured step could run in Python
@pytest.mark.parametrize("names", [*itertools.product(("jacfwd", "jacrev", "vmap"), repeat=2)], ids="-".join)
@pytest.mark.parametrize("wrap", [mt.compile, mt.capture])
def test_transforms_work_inside_compile_and_capture(wrap, names):
    function = STEPS[names[1]](STEPS[names[0]](lambda x: curved(x) * ScaledExp.apply(x, x, "")[0]))
    wrapped = wrap(function)
    for seed in range(4):
        assert_same(wrapped(randn(3, seed=seed)), function(randn(3, seed=seed)))


@pytest.mark.parametrize(
    ("wrap", "name"), [*itertools.product([mt.compile], STEPS), (mt.capture, "vmap"), (mt.capture, "jvp")]
)
def test_a_compiled_or_captured_function_can_be_transformed(wrap, name):
    wrapped = wrap(curved)
    for seed in range(4):
        x = randn(3, seed=seed)
        assert_same((wrapped(x), STEPS[name](wrapped)(x)), (curved(x), STEPS[name](curved)(x)))


def by_reverse(f, x):
    return grad(f)(x)


def by_forward(f, x):
    return jvp(f, (x,), (mt.ones_like(x),))[1]


@pytest.mark.parametrize(("outer", "inner"), [*itertools.product((by_reverse, by_forward), repeat=2)])
def test_levels_are_not_confused(outer, inner):
    one = mt.tensor(1.0)
    assert outer(lambda x: x * inner(lambda y: x + y, one), one) == 1
    assert outer(lambda x: x * inner(lambda y: x * y, x), 3 * one) == 6


def test_a_derivative_by_a_tangent_passes_through_a_gradient():
    x, v = randn(3), randn(3, seed=1)
    found = grad(lambda v: jvp(grad(lambda x: x.logsumexp(0)), (x,), (v,))[1][0])(v)
    assert_same(found, hessian(lambda x: x.logsumexp(0))(x)[0])


def test_results_have_a_history_only_where_something_outside_needs_it():
    x, weight = randn(3), randn(3, seed=1).requires_grad_()
    found, (value, aux) = func.grad_and_value(lambda x: (x.square().sum(), {"x": x + 1}), has_aux=True)(x)
    assert not any(each.requires_grad for each in (x, found, value, aux["x"], vmap(hessian(mt.prod))(x[None])))
    assert_same((found, aux), (2 * x, x + 1))
    grad(lambda x: (x * weight).sin().sum())(x).sum().backward()
    assert_same(weight.grad, (x * weight).cos() - x * weight * (x * weight).sin())
    with mt.no_grad():
        assert not grad(lambda x: (x * weight).sum())(x).requires_grad
        assert_same(jvp(mt.sin, (x,), (x,))[1], x * x.cos())
    assert_same(grad(lambda x: (x * mt.no_grad(mt.sin)(x)).sum())(x), x.sin())
    assert_same(vmap(grad(lambda x, _: x * x.data, (0, 1)))(x, x), (x, 0 * x))


def test_a_tensor_made_inside_takes_a_tangent_and_can_lose_it():
    def function(x):
        y = mt.zeros(2, 3, dtype=x.dtype)
        early = y[1]
        y[1] = x * x
        z = 2 * x
        head = z[:2]
        z.zero_()
        return y, early + 0, head + 0

    x = randn(3)
    assert_same(jacfwd(function)(x), (mt.stack([0 * x.diag(), 2 * x.diag()]), 2 * x.diag(), mt.zeros(2, 3)))


def test_a_batched_integer_indexes_like_a_number():
    x, i, columns = randn(4, 3, 5, 2), mt.tensor([2, 0, -1, 1]), mt.tensor([1, 0, 1])

    def function(x, i):
        y = x.clone()
        y[i, 1:] += x[0, :4]
        return x[i], x[:, i], x[i, :, columns], y

    assert_same(vmap(function)(x, i), list(map(mt.stack, zip(*map(function, x, i)))))


def of_trees(t):
    def function(tree, scale, unused):
        return {"a": tree[0].sin() @ tree[1] * scale, "b": (tree[1].square().sum(), scale)}, tree[0] + 1

    args = [randn(2, 3, library=t), randn(3, library=t)], randn(library=t), randn(2, library=t)
    f, seeds = t.func, {"a": args[2], "b": (args[1], args[1] + 1)}
    result, pull_back, aux = f.vjp(function, *args, has_aux=True)
    return [
        (result, pull_back(seeds), aux),
        f.jvp(function, args, args, has_aux=True),
        f.jacrev(function, (0, 2), has_aux=True, chunk_size=1)(*args),
        f.jacfwd(function, (1, 0), has_aux=True)(*args),
        f.hessian(lambda *args: function(*args)[0]["a"], (0, 1))(*args),
    ]


def of_functional(t):
    f, x, y = t.autograd.functional, randn(2, 3, library=t), randn(3, library=t)
    vectors, scalar = (lambda x, y: ((x @ y).exp(), y.cumprod(0))), (lambda x, y: (x @ y).logsumexp(0))
    found = [f.vjp(vectors, (x, y), (y[:2], y)), f.jvp(vectors, (x, y), (x, y)), f.vjp(t.sum, x)]
    found += [f.vhp(scalar, (x, y), (x, y)), f.hvp(scalar, (x, y), (x, y))]
    for strategy in ("reverse-mode", "forward-mode"):
        found += [f.jacobian(vectors, (x, y), False, False, True, strategy)]
        found += [f.hessian(scalar, (x, y), False, False, True, strategy)]
    found += [t.autograd.grad((x @ y.requires_grad_()).sin(), y, x.T, is_grads_batched=True)]
    with t.autograd.forward_ad.dual_level():
        result = (x @ t.autograd.forward_ad.make_dual(y, x[0])).softmax(0)
        found += [t.autograd.forward_ad.unpack_dual(result)]
        found += [t.autograd.forward_ad.unpack_dual(t.autograd.grad(result[0], y, create_graph=True)[0])]
    return found


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from PyTorch's own imports
@pytest.mark.parametrize("work", [of_trees, of_functional])
def test_results_match_pytorchs(work, torch):
    assert_same(work(mt), work(torch))


def test_vectorize_takes_one_pass_and_changes_no_result():
    def jacobian(size, **options):
        return functional.jacobian(lambda x: x.cumsum(0).sin(), randn(size), **options)

    for strategy in ("reverse-mode", "forward-mode"):
        few, many = (calls_of(lambda n=n, s=strategy: jacobian(n, vectorize=True, strategy=s)) for n in (2, 9))
        assert few == many
        assert_same([jacobian(4, strategy=strategy, vectorize=flag) for flag in (False, True)], [jacobian(4)] * 2)
        with pytest.raises(RuntimeError, match="independent of input 1"):
            functional.jacobian(lambda x, _: x, (randn(2), randn(2)), strict=True, vectorize=True, strategy=strategy)


def test_a_plain_backward_pass_carries_tangents_and_they_end_with_their_level():
    x, v = randn(3).requires_grad_(), randn(3, seed=1)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, v)
        dual.softmax(0)[0].backward()
        tangent = forward_ad.unpack_dual(x.grad).tangent
        assert [forward_ad.unpack_dual(each).tangent for each in (x, dual.detach(), dual.data)] == [None] * 3
        with pytest.raises(RuntimeError, match="began inside its vmap"):
            vmap(forward_ad.make_dual)(v, v)
    assert not x.grad.requires_grad
    assert_same(tangent, hessian(lambda x: x.softmax(0)[0])(x) @ v)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(dual).tangent is None


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(7, 8, padding_idx=0), nn.GRU(8, 8, batch_first=True)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
        self.image = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.MaxPool2d(2),
            nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(32, 5), nn.Tanh(), nn.Linear(5, 3),
        )  # fmt: skip

    def forward(self, tokens):
        return self.image(self.block(self.gru(self.embed(tokens))[0])[:, None])


def test_per_sample_gradients_match_a_loop_and_take_no_more_calls_for_more_samples():
    model, tokens, labels = Mixed().double().eval(), mt.randint(7, (5, 4)), mt.randint(3, (5,))
    parameters = {name: x.detach() for name, x in model.named_parameters()}
    per_sample = vmap(grad(lambda p, x, y: F.cross_entropy(functional_call(model, p, x[None]), y[None])), (None, 0, 0))
    losses = [F.cross_entropy(model(x[None]), y[None]) for x, y in zip(tokens, labels)]
    expected = zip(*[mt.autograd.grad(loss, list(model.parameters())) for loss in losses])
    assert_same(per_sample(parameters, tokens, labels), list(map(mt.stack, expected)))
    few, many = (calls_of(lambda n=n: per_sample(parameters, tokens[:n], labels[:n])) for n in (2, 5))
    assert few == many


def test_an_ensemble_trains_as_its_members_would():
    models, tokens = [Mixed().double() for _ in range(3)], mt.randint(7, (5, 4))
    parameters, buffers = func.stack_module_state(models)
    base = copy.deepcopy(models[0])
    found = vmap(lambda p, b: functional_call(base, (p, b), tokens))(parameters, buffers)
    expected = mt.stack([model(tokens) for model in models])
    (found.sin().sum() + expected.sin().sum()).backward()
    assert_same(found, expected)
    assert_same(buffers, func.stack_module_state(models)[1])
    for name, stacked in parameters.items():
        assert_same(stacked.grad, mt.stack([model.get_parameter(name).grad for model in models]))
    with pytest.raises(RuntimeError, match="all training or none"):
        func.stack_module_state([base, copy.deepcopy(base).eval()])
    assert vmap(func.replace_all_batch_norm_modules_(base))(tokens.expand(2, 5, 4)).shape == (2, 5, 3)


def test_functional_call_follows_ties_and_restores_the_module():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    own = model[1].weight = model[0].weight
    x, twice = mt.ones(2), 2 * mt.eye(2)
    assert functional_call(model, {"0.weight": twice}, x, strict=True).tolist() == [4, 4]
    assert_same(functional_call(model, {"1.weight": twice}, (x,), tie_weights=False), 2 * own @ x, 1e-6)
    for given, options, kind, pattern in [
        ({"0.weight": twice, "1.weight": twice + 0}, {}, ValueError, "are tied"),
        ([{"0.weight": twice}] * 2, {}, ValueError, "more than one"),
        ({"0.other": twice}, {"strict": True}, RuntimeError, r"missing \['0.weight', '1.weight'\], and unexpected"),
        ({"0.weight": 2.0}, {}, TypeError, "must be a Tensor"),
        ({"0.weight": mt.eye(3), "0.other": twice}, {}, RuntimeError, "Gemm"),
    ]:
        with pytest.raises(kind, match=pattern):
            functional_call(model, given, x, **options)
        assert model[0].weight is model[1].weight is next(model.parameters()) is own and not hasattr(model[0], "other")


def test_a_buffer_that_is_assigned_during_a_functional_call_reaches_the_dictionary():
    model, state = nn.Identity(), {"count": mt.tensor(5)}
    model.register_buffer("count", mt.tensor(0))
    model.register_forward_hook(lambda module, *_: setattr(module, "count", module.count + 1))
    functional_call(model, state, mt.ones(1))
    assert (model.count, state["count"]) == (0, 6)


@pytest.mark.parametrize("names", [*itertools.product(("jvp", "jacrev", "vmap"), repeat=2)], ids="-".join)
def test_checkpoints_hooks_and_masks_of_modules_are_transformed(names):
    layer = nn.TransformerEncoderLayer(3, 1, 4, dropout=0, activation="gelu").double().requires_grad_(False)
    layer.register_full_backward_hook(lambda *_: None)
    check_nesting(lambda x: checkpoint(lambda x: layer(x.outer(x).sin(), x.outer(x))[0], x, use_reentrant=False), names)


def test_autocast_applies_outside_a_transform_as_inside():
    x, weight = mt.randn(3, 1, 2, 5), mt.randn(2, 2, 3)
    with mt.autocast("cpu"):
        found = vmap(lambda x: jvp(lambda x: F.conv1d(x, weight), (x,), (x,)))(x)
        expected = F.conv1d(x[:, 0], weight)[:, None]
    assert all(each.dtype is mt.bfloat16 and each.equal(expected) for each in found)


class ScaledExp(Function):
    """`scale * exp(x)`, but its rules know only what is saved for them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale, _name):
        return scale.detach() * x.detach().exp(), x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(inputs[0], output[0])
        ctx.save_for_forward(inputs[0], output[0])

    @staticmethod
    def backward(ctx, grad, _):
        x, result = ctx.saved_tensors
        return grad * result, grad * x.exp(), None

    @staticmethod
    def jvp(ctx, of_x, of_scale, _):
        x, result = ctx.saved_tensors
        return of_x * result + of_scale * x.exp(), None


class ByNumpy(ScaledExp):
    generate_vmap_rule = False

    @staticmethod
    def forward(x, scale, _name):
        return mt.from_numpy(scale.numpy(force=True) * np.exp(x.numpy(force=True))), x.argmax(-1)

    @staticmethod
    def vmap(info, in_dims, x, scale, name):
        assert in_dims[2] is None
        x, scale = (t.expand(info.batch_size, *t.shape) if d is None else t for t, d in zip((x, scale), in_dims))
        return ByNumpy.apply(x, scale, name), (0, 0)


@pytest.mark.parametrize("names", NESTINGS[-27:], ids="-".join)
@pytest.mark.parametrize("function", [ScaledExp, ByNumpy])
def test_a_custom_functions_rules_serve_every_nesting(function, names):
    shared = randn(3, seed=1)
    check_nesting(lambda x: function.apply(x.sin(), x, "a")[0] + function.apply(shared, x.cos(), "b")[0], names)


class Reversed(Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = jvp = staticmethod(lambda ctx, grad: -grad)


class Plain(Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


def test_a_custom_function_is_differentiated_by_its_rules_or_not_at_all():
    x = randn(3)
    for transform in (jacrev, jacfwd):
        assert_same(transform(vmap(lambda x: Reversed.apply(x) + 3 * x))(x), 2 * mt.eye(3))
    assert_same((vmap(Plain.apply)(x), jacrev(Plain.apply)(x)), (2 * x, 2 * mt.eye(3)))
    with pytest.raises(RuntimeError, match=r"Plain: .* generate_vmap_rule"):
        vmap(grad(Plain.apply))(x)
    with pytest.raises(NotImplementedError, match=r"Plain: .* must define jvp"):
        jacfwd(Plain.apply)(x)


def test_gradcheck_checks_each_way_that_it_is_asked_to():
    class WrongTangent(Plain):
        jvp = staticmethod(lambda ctx, tangent: 3 * tangent)

    x, every = randn(3).requires_grad_(), {"check_forward_ad": True, "check_batched_grad": True}
    assert gradcheck(lambda x: (x * 1j).exp(), x, **every, check_batched_forward_grad=True)
    assert gradgradcheck(curved, x, check_fwd_over_rev=True, check_batched_grad=True)
    assert gradcheck(WrongTangent.apply, x, check_batched_grad=True)
    with pytest.raises(GradcheckError, match="forward mode gives 3 and finite differences give 2"):
        gradcheck(WrongTangent.apply, x, check_forward_ad=True)
    with pytest.raises(GradcheckError, match="batched forward mode gives 3"):
        gradcheck(WrongTangent.apply, x, check_batched_forward_grad=True)


def test_a_custom_function_can_change_its_input_in_forward_mode():
    class Doubled(Plain):
        forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x.mul_(2))
        jvp = staticmethod(lambda ctx, tangent: 2 * tangent)

    def function(x):
        head = (y := x.sin())[:2]
        Doubled.apply(y)
        return head * y[1:]

    assert gradcheck(function, randn(3).requires_grad_(), check_forward_ad=True)


def fused_product(a, b):
    return mt.fused.Plan(mt.fused.Spec(a.shape, a.dtype), b, post_ops=[mt.fused.Eltwise("tanh")])(a)


@pytest.mark.parametrize("function", [fused_product, lambda a, b: a * (mt.eye(2).double().to_sparse_csr() @ b).sum()])
def test_products_that_keep_an_operand_apart_are_transformed_too(function):
    a, b = randn(3, 4, 2), randn(3, 2, 5)
    assert_same(vmap(function)(a, b), mt.stack(list(map(function, a, b))))
    assert_same(jacfwd(function, (0, 1))(a[0], b[0]), functional.jacobian(function, (a[0], b[0])))
