"""The engine, in-place changes, custom functions and the gradient checkers."""

import gc
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import microtorch
from microtorch.autograd import Function, GradcheckError, grad, gradcheck, gradgradcheck
from microtorch.autograd.function import once_differentiable
from microtorch.autograd.functional import hessian, jacobian
from microtorch.ops.moving.mutation import is_differentiated


def leaf(*shape):
    return microtorch.randn(shape, dtype=microtorch.float64, requires_grad=True)


def test_gradients_add_up_across_paths_and_calls():
    x = leaf(3)
    for calls in (1, 2):
        (x * x + x).sum().backward()
        np.testing.assert_allclose(x.grad.numpy(), calls * (2 * x.detach().numpy() + 1))


def test_a_grad_shares_memory_with_nothing():
    a, b, upstream = leaf(3), leaf(3), microtorch.ones(3, dtype=microtorch.float64)
    (a + b).backward(upstream)
    a.grad.mul_(5)
    (a + a + a).backward(upstream)
    assert (a.grad.tolist(), b.grad.tolist(), upstream.tolist()) == ([8] * 3, [1] * 3, [1] * 3)


def test_grad_leaves_grad_alone_and_skips_what_is_not_asked_for():
    class Fails(Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: pytest.fail("this branch was not asked for"))

    a, b, unused = leaf(), leaf(), leaf()
    y = 3 * a + Fails.apply(b)
    assert grad(y, a, retain_graph=True)[0].item() == 3 and a.grad is None
    assert grad(y, [a, unused], retain_graph=True, allow_unused=True)[1] is None
    with pytest.raises(RuntimeError, match="input 1 was not used"):
        grad(y, [a, unused], retain_graph=True)
    y.backward(inputs=[a])
    assert a.grad.item() == 3 and b.grad is None


def test_derivatives_to_the_fifth_order():
    x = microtorch.tensor([[0.5]], dtype=microtorch.float64, requires_grad=True)
    y = (2 * x).exp() + x @ x @ x
    for order, cubic in enumerate([0.75, 3, 6, 0, 0], 1):
        (y,) = grad(y.sum(), x, create_graph=True)
        assert y.item() == pytest.approx(2**order * np.e + cubic)


def test_a_freed_graph_is_refused_before_any_grad_changes():
    a, b = leaf(2, 2), leaf()
    product = (a @ a).sum()
    product.backward(retain_graph=True)
    product.backward()
    with pytest.raises(RuntimeError, match="MatMul.*second time.*retain_graph"):
        (product + b).backward()
    assert b.grad is None


@pytest.mark.parametrize("change", [lambda h: h.add_(1), lambda h: h.T[0].zero_(), lambda h: h.detach().fill_(2)])
def test_a_changed_saved_tensor_is_an_error_naming_the_op(change):
    h = leaf(2, 2) * 1
    y = (h @ h).sum()
    change(h)
    with pytest.raises(RuntimeError, match=r"MatMul.*inplace.*\(2, 2\).*version 1"):
        y.backward()


def test_only_what_a_gradient_needs_is_kept():
    x, constant = leaf(3), microtorch.ones(3, dtype=microtorch.float64)
    h = x * 1
    y, watched = h * constant, weakref.ref(h)
    del h
    assert watched() is None
    y.sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_a_graph_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        x = leaf(3)
        y = Cube.apply(x.tanh()).exp()
        watched = [weakref.ref(item) for item in (x, y, y.grad_fn)]
        del x, y
        assert [reference() for reference in watched] == [None] * 3
    finally:
        gc.enable()


def test_a_million_nodes_need_no_recursion(run_python):
    printed = run_python(
        """
        import gc, microtorch
        gc.disable()  # it only slows the test
        x = y = microtorch.ones((), dtype=microtorch.float64, requires_grad=True)
        for _ in range(500_000):  # each adds two nodes to the longest path
            y = y + y * 2e-6
        y.backward(retain_graph=True)
        del y
        print(x.grad.item())
    """,
        timeout=600,
    )
    assert float(printed) == pytest.approx(np.e, 1e-5)


@pytest.mark.parametrize(
    ("action", "pattern"),
    [
        (lambda x: x.backward(), r"scalar.*\(3,\)"),
        (lambda x: x.backward(microtorch.ones(2)), r"\(2,\).*\(3,\)"),
        (lambda x: x.detach().sum().backward(), "does not require grad"),
        (lambda x: x.add_(1), "add_.*leaf"),
        (lambda x: x[0].zero_(), "leaf"),
        (lambda x: (x * 1)[:1].expand(3).mul_(2), "one memory location"),
        (lambda x: (x * 1).requires_grad_(False), "leaf"),
        (lambda x: x.long().requires_grad_(), "int64"),
        (lambda x: setattr(x, "grad", microtorch.ones(3)), "float64.*float32"),
        (lambda x: x.numpy(), "detach"),
        (lambda x: x.detach().long().add_(0.5), "can't be cast"),
        (lambda x: x.detach().add_(microtorch.ones(2, 3)), r"\(2, 3\).*\(3,\)"),
    ],
)
def test_misuse_is_a_runtime_error(action, pattern):
    x = leaf(3)
    before = x.tolist()
    with pytest.raises(RuntimeError, match=pattern):
        action(x)
    assert x.tolist() == before


VIEWS = [
    lambda v: v.transpose(0, -1),
    lambda v: v[1:] if len(v) > 1 else v,
    lambda v: v[..., ::2],
    lambda v: v[0] if v.ndim > 1 else v,
    lambda v: v[None],
]
CHANGES = [
    lambda v, w: v.mul_(w),
    lambda v, w: v.add_(v.clone() * w),
    lambda v, w: v.copy_(w),
    lambda v, w: v.zero_(),
    lambda v, w: v.__setitem__([0], w * 2),
]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from(VIEWS), st.sampled_from([None, *CHANGES])), max_size=6),
    st.booleans(),
)
def test_any_program_of_views_and_changes_has_true_gradients(steps, tracked_base):
    def program(x, w):
        tensors = [(x * 1 if tracked_base else microtorch.ones(x.shape, dtype=x.dtype)).T.clone()]
        for source, view, change in steps:
            tensors.append(view(tensors[source % len(tensors)]))
            if change:
                change(tensors[-1], w)
        return sum((i + 1) * (tensor * tensor).sum() for i, tensor in enumerate(tensors)) + x.sum() * w

    assert gradcheck(program, (leaf(3, 2), leaf()))
    assert gradgradcheck(program, (leaf(3, 2), leaf()))


def test_overlapping_in_place_operands_are_read_before_they_are_written():
    x = microtorch.arange(100.0)
    x[1:] += x[:-1]
    assert x.tolist() == [0, *range(1, 198, 2)]


def test_hooks_and_retained_gradients():
    x, seen = leaf(2), []
    h = x * 2
    h.retain_grad()
    handle = h.register_hook(lambda grad: grad * 10)
    x.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.tolist()))
    (h + h).sum().backward(retain_graph=True)
    assert h.grad.tolist() == [20, 20]
    handle.remove()
    h.sum().backward()
    assert seen == [[40, 40], [42, 42]]


def test_the_graph_can_be_walked():
    layer = microtorch.nn.Linear(2, 3)
    node = layer(microtorch.ones(4, 2)).grad_fn
    assert node.name() == "Gemm"
    assert [id(source.variable) for source, _ in node.next_functions if source] == [id(layer.weight), id(layer.bias)]


def test_grad_mode_belongs_to_a_thread_and_is_restored():
    x, elsewhere = leaf(), []

    @microtorch.no_grad()
    def values():
        yield x * 2
        raise KeyError

    with microtorch.no_grad():
        thread = threading.Thread(target=lambda: elsewhere.append(x * 2))
        thread.start()
        thread.join()
        assert not (x * 2).requires_grad
        with microtorch.enable_grad():
            assert (x * 2).requires_grad
    generator = values()
    assert elsewhere[0].requires_grad and not next(generator).requires_grad and microtorch.is_grad_enabled()
    with pytest.raises(KeyError):
        next(generator)
    with microtorch.set_grad_enabled(False):
        assert not microtorch.is_grad_enabled()
    assert microtorch.is_grad_enabled()


def test_threads_may_share_parameters():
    w = microtorch.zeros(300, 300, requires_grad=True)
    threads = [threading.Thread(target=lambda: [(w * 2).sum().backward() for _ in range(50)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (w.grad == 400).all()


class Cube(Function):
    @staticmethod
    def forward(ctx, x, slope=3):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return x**3

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * ctx.slope * x**2, None


class ExpAndSign(Function):
    @staticmethod
    def forward(x):
        return x.sgn(), x.exp(), 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[0])
        ctx.save_for_backward(output[1])

    @staticmethod
    def backward(ctx, _, grad_exp, grad_double):
        return grad_exp * ctx.saved_tensors[0] + 2 * grad_double


class ExpInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def exp_of_part(x):
    y = x * 1
    ExpInPlace.apply(y[1:])
    return y


@pytest.mark.parametrize("function", [Cube.apply, ExpAndSign.apply, lambda x: ExpInPlace.apply(x * 1), exp_of_part])
def test_custom_functions_differentiate_twice(function):
    assert gradcheck(function, leaf(3)) and gradgradcheck(function, leaf(3))


def test_custom_functions_guard_what_they_save():
    h = leaf(2) * 1
    y = Cube.apply(h).sum()
    assert not ExpAndSign.apply(h)[0].requires_grad
    h.zero_()
    with pytest.raises(RuntimeError, match="CubeBackward.*inplace"):
        y.backward()


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:]])
def test_a_function_cannot_be_used_to_change_its_input_unseen(part):
    class Reversed(Function):
        forward = staticmethod(lambda ctx, x: part(x))
        backward = staticmethod(lambda ctx, grad: -grad.sum().expand(3))

    x = leaf(3)
    y = Reversed.apply(x * 1)
    assert y.grad_fn.name() == "ReversedBackward" and grad(y[0], x)[0].tolist() == [-1] * 3
    with pytest.raises(RuntimeError, match="relu_: a view made .* by a Function"):
        y.relu_()


def test_what_is_marked_dirty_counts_as_changed_and_must_be_returned():
    class Cleared(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            x.numpy().fill(0)
            return x.clone()

    x = microtorch.ones(2)
    total = (x * leaf(2).float()).sum()
    Cleared.apply(x)
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()
    with pytest.raises(RuntimeError, match="Cleared: forward must return"):
        Cleared.apply(leaf(2) * 1)


def test_gradcheck_refuses_an_input_whose_elements_cannot_move_alone():
    with pytest.raises(RuntimeError, match="gradcheck: several elements"):
        gradcheck(microtorch.exp, leaf(1).expand(3))


@pytest.mark.parametrize(
    ("returned", "kind", "pattern"),
    [
        (microtorch.ones(2), RuntimeError, r"\(2,\).*\(3,\)"),
        ((), RuntimeError, "0 gradients"),
        (1.0, TypeError, "float"),
    ],
)
def test_a_malformed_gradient_names_its_function(returned, kind, pattern):
    class Odd(Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: returned)

    with pytest.raises(kind, match=f"OddBackward.*{pattern}"):
        Odd.apply(leaf(3)).sum().backward()


def test_gradcheck_says_which_input_and_element_is_wrong():
    slopes = microtorch.full((2, 3), 3.0)
    slopes[1, 2] = 3.1
    inputs = leaf(), microtorch.ones(2, 3, dtype=microtorch.float64, requires_grad=True)

    def wrong(scale, x):
        return Cube.apply(x, slopes) + scale

    with pytest.raises(
        GradcheckError, match=r"input 1: .* input element \[1, 2\], backward gives 3.09.* give 3 \(1 of 36"
    ):
        gradcheck(wrong, inputs)
    assert gradcheck(wrong, inputs, raise_exception=False) is False
    assert inputs[1].tolist() == [[1] * 3] * 2


@pytest.mark.parametrize(
    "function", [lambda x: Cube.apply(x, np.nan), lambda x: x.detach() * 2, lambda x: x * x.detach()]
)
def test_gradcheck_catches_nan_and_lost_history(function):
    assert not gradcheck(function, leaf(2), raise_exception=False)


def test_gradgradcheck_catches_a_backward_without_history():
    class Once(Cube):
        backward = staticmethod(lambda ctx, grad: (3 * grad * ctx.saved_tensors[0].detach() ** 2, None))

    assert gradcheck(Once.apply, leaf(2))
    with pytest.raises(GradcheckError, match="output 0 with respect to input 0"):
        gradgradcheck(Once.apply, leaf(2))


def test_jacobians_and_hessians_match_their_formulas():
    a, x, unused = leaf(2, 3), leaf(3), leaf(0)
    (by_a, by_x, by_unused), constant = jacobian(lambda a, x, _: (a @ x, microtorch.ones(4)), (a, x, unused))
    assert by_x.equal(a) and by_a.equal(microtorch.eye(2)[:, :, None] * x) and by_unused.shape == (2, 0)
    assert not by_x.requires_grad and constant[0].shape == (4, 2, 3) and not constant[0].any() and x.grad is None
    with microtorch.no_grad():
        assert hessian(lambda x: (a @ x).square().sum(), x).allclose(2 * a.T @ a)
    (twice, mixed), (_, linear) = hessian(lambda u, v: (u**3 * v).sum(), (x, x))
    assert twice.allclose((6 * x * x).diag()) and mixed.allclose((3 * x * x).diag()) and not linear.any()
    assert gradcheck(lambda x: hessian(lambda x: x.prod().sin(), x, create_graph=True), x)
    assert jacobian(lambda x: x[:0], x).shape == (0, 3)
    with pytest.raises(RuntimeError, match="independent of input 1"):
        jacobian(lambda a, x: a, (a, x), strict=True)
    with pytest.raises(RuntimeError, match=r"one element, got \(3,\)"):
        hessian(microtorch.exp, x)


def test_a_backward_that_is_marked_refuses_a_second_derivative():
    class Cube(Function):
        @staticmethod
        def forward(ctx, x, unused):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return grad * microtorch.from_numpy(3 * ctx.saved_tensors[0].detach().numpy() ** 2), None

    x = leaf(3)
    assert gradcheck(lambda x: Cube.apply(x, 0), x)
    (first,) = grad(Cube.apply(x, 0).sum(), x, create_graph=True)
    assert first.allclose(3 * x * x)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad((first + x).sum(), x)


def test_a_functions_view_is_refused_once_its_input_has_changed():
    class Reverse(microtorch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return -grad

    leaf = microtorch.ones(2, requires_grad=True)
    hidden = leaf * 1
    reversed_ = Reverse.apply(hidden)
    earlier = reversed_.sum()
    hidden.mul_(3)
    with pytest.raises(RuntimeError, match="ReverseBackward.*modified by an inplace"):
        reversed_.sum()
    earlier.backward()
    assert leaf.grad.tolist() == [-1, -1]


def test_only_a_tensor_that_needs_a_derivative_is_differentiated():
    x = microtorch.ones(1, requires_grad=True)
    assert not is_differentiated() and not is_differentiated(None, 2.0, x.detach()) and is_differentiated(None, x)
    with microtorch.no_grad(), microtorch.autograd.forward_ad.dual_level():
        dual = microtorch.autograd.forward_ad.make_dual(x.detach(), x.detach())
        assert not is_differentiated() and not is_differentiated(x) and is_differentiated(x, dual)
