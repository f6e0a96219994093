"""`torch.utils.flop_counter`: the multiplications and additions of dense products, convolutions and attention."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from math import prod
from typing import Any, Self

import numpy as np

from microtorch.core.primitive import Primitive
from microtorch.core.seam import Transform
from microtorch.core.tensor import Tensor
from microtorch.nn.modules import module
from microtorch.utils.tables import as_text


def _product(result: Tensor, a: Tensor, b: Tensor, c: Any, alpha: Any, beta: Any, ta: bool, tb: bool, *_: Any) -> int:
    columns = 1 if b.ndim == 1 else b.shape[-2 if tb else -1]
    return prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2])) * prod(a.shape[-2:]) * columns


def _attention(query: Tensor, key: Tensor, value: Tensor, with_keys: int, with_values: int) -> int:
    return prod(query.shape[:-1]) * key.shape[-2] * (with_keys * key.shape[-1] + with_values * value.shape[-1])


# For each primitive, how many pairs of numbers it multiplies, given its result and its arguments.
PAIRS: dict[str, Any] = {
    **dict.fromkeys(("MatMul", "Gemm", "ActivatedGemm"), _product),
    "Contract": lambda _, a, b, labels, *rest: prod(dict(zip("".join(labels), (*a.shape, *b.shape))).values()),
    "Convolution": lambda result, x, weight, *_: result.numel() * prod(weight.shape[1:]),
    "ConvolutionTransposed": lambda _, g, weight, *rest: g.numel() * prod(weight.shape[1:]),
    "ConvolutionWeight": lambda weight, x, g, _: g.numel() * prod(weight.shape[1:]),
    "Attention": lambda _, query, key, value, *rest: _attention(query, key, value, 1, 1),
    "AttentionBackward": lambda _, query, key, value, *rest: _attention(query, key, value, 3, 2),
}


class FlopCounterMode:
    """Within the block, count by module and by op. The work of a backward pass is counted only under "Global"."""

    def __init__(self, mods: Any = None, depth: int = 2, display: bool = True) -> None:
        self.depth, self.display = depth, display
        self.flop_counts = defaultdict[str, Counter[str]](Counter)

    def __enter__(self) -> Self:
        self.flop_counts.clear()
        self._names, self._inside, self._stack = dict[Any, str](), ["Global"], ExitStack()
        self._stack.enter_context(module.register_module_forward_pre_hook(self._before))
        self._stack.enter_context(module.register_module_forward_hook(self._after, always_call=True))
        self._stack.enter_context(Transform(dict.fromkeys(PAIRS, self._count)))
        return self

    def __exit__(self, *_exception: object) -> None:
        self._stack.close()
        if self.display:
            print(self.get_table())

    def _before(self, layer: module.Module, _args: Any) -> None:
        if layer not in self._names:
            self._names |= {each: name for name, each in layer.named_modules(prefix=type(layer).__name__)}
        self._inside.append(self._names[layer])

    def _after(self, *_arguments: Any) -> None:
        self._inside.pop()

    def _count(self, primitive: Primitive, *arguments: Any) -> Any:
        result = primitive(*arguments)
        for name in dict.fromkeys(self._inside):
            self.flop_counts[name][primitive.name] += 2 * PAIRS[primitive.key](result, *arguments)
        return result

    def get_flop_counts(self) -> dict[str, dict[str, int]]:
        return {name: dict(counts) for name, counts in self.flop_counts.items()}

    def get_total_flops(self) -> int:
        return self.flop_counts["Global"].total()

    def get_table(self, depth: int | None = None) -> str:
        shown = [name for name in self.flop_counts if name.count(".") < (depth or self.depth)]
        return as_text(["Module", "FLOP"], [[name, f"{self.flop_counts[name].total():,}"] for name in shown])
