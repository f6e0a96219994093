"""The parts of PyTorch that libraries use and scripts rarely do. One program must print the same on both."""

import pytest

PROGRAM = """
    import abc, torch
    from torch import nn
    from torch.nn.modules.utils import _pair, consume_prefix_in_state_dict_if_present
    from torch.utils.flop_counter import FlopCounterMode
    from torch.utils.hooks import RemovableHandle

    xs, ys = [torch.tensor([1.0, -2]), torch.tensor([[4.0]])], [torch.tensor([2.0, 4]), torch.tensor([[8.0]])]
    torch._foreach_addcdiv_(xs, ys, torch._foreach_pow(2.0, ys), [4, 32])
    torch._foreach_add_(xs, ys, alpha=0.5)
    torch._foreach_maximum_(xs, 2)
    print([x.tolist() for x in (*xs, *torch._foreach_norm(xs, 1), *torch._foreach_mul(xs, torch.tensor(2.0)))])

    @torch.library.custom_op("tests::scale", mutates_args=())
    def scale(x: torch.Tensor, factor: float = 3.0) -> torch.Tensor:
        return x * factor

    def keep(ctx, inputs, output):
        ctx.factor = inputs[1]

    scale.register_autograd(lambda ctx, grad: (grad * ctx.factor * 10, None), setup_context=keep)
    x = torch.ones(1, requires_grad=True)
    (scale(x) + torch.ops.tests.scale(x, 2.0)).backward()
    print(x.grad.item())

    class Model(nn.Sequential, abc.ABC):
        pass

    model = Model(nn.Conv2d(2, 4, 3), nn.ConvTranspose2d(4, 3, 2), nn.Linear(7, 5), nn.ReLU())
    with FlopCounterMode(display=False) as counter:
        torch.einsum("abcd,de->abce", model(torch.ones(2, 2, 8, 8)), torch.ones(5, 3)).sum().backward()
    print(counter.get_total_flops())
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.ones(2, 2, 8, 8))
    print(sorted((name, sum(counts.values())) for name, counts in counter.get_flop_counts().items()))

    state = nn.DataParallel(model).state_dict()
    consume_prefix_in_state_dict_if_present(state, "module.")
    model._register_load_state_dict_pre_hook(lambda state, prefix, *rest: print(len(state), repr(prefix)))
    print(model.load_state_dict(state), [name for name, _ in model._named_members(lambda m: m._parameters.items())])

    hooks = __import__("collections").OrderedDict()
    with RemovableHandle(hooks) as handle:
        print(len(hooks))
        hooks[handle.id] = print
    loader = torch.utils.data.DataLoader([1])
    print(hooks, loader.prefetch_factor, _pair(3), torch._C._nn._parse_to("meta", torch.half)[:2], x.shape, x.layout)
    print("Tanh" in vars(nn.modules.activation), vars(torch.optim)["Adam"] is torch.optim.Adam, torch.typename(x))
    print([torch.__version__ > x for x in ("2.13.0a0", "2.13.0.dev1", "2.13.1rc1")], torch._C._nn._parse_to(x, True)[2])
    print((torch.tensor([255, 77], dtype=torch.uint8) & -32).tolist(), x.tensor_split(sections=2)[1].shape)
"""


def test_it_prints_what_pytorch_prints(launch):
    pytest.importorskip("torch")
    assert launch(PROGRAM).stdout == launch(PROGRAM, launcher=()).stdout


def test_what_would_be_lost_is_refused(launch):
    launch("""
        import pytest, torch

        total = torch.library.custom_op("tests::total", lambda parts: sum(parts), mutates_args=())
        assert total([torch.ones(())] * 2) == 2
        with pytest.raises(NotImplementedError, match="tests::total: gradients"):
            total([torch.ones((), requires_grad=True)])
        with torch.autograd.profiler.profile(use_cuda=False, record_shapes=True):
            pass
        with pytest.raises((TypeError, NotImplementedError), match="with_flops"):
            torch.autograd.profiler.profile(with_flops=True)
    """)
