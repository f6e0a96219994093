"""`matmul`, and the plan that validates one such product once and runs it many times."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends import CPU
from microtorch.backends.common.fused import FORMATS, Coded, Format, plain
from microtorch.core import dtypes
from microtorch.core.aside import once
from microtorch.core.caching import WeightCache
from microtorch.core.grad_mode import no_grad
from microtorch.core.levels import is_transforming
from microtorch.core.tensor import Tensor, is_grad_enabled
from microtorch.formulas.post_ops import POST_OPS
from microtorch.fused import checks, operands
from microtorch.fused.operands import GroupSize, QuantizedTensor, Spec, TypeLike, format_of
from microtorch.fused.post_ops import Binary, Eltwise, Named, PostOp, PRelu, Sum
from microtorch.fused.product import Recipe, draw_seed, product, recorded_product, round_rows
from microtorch.ops.moving.mutation import is_differentiated

Multiplicand = Tensor | QuantizedTensor
ADD: Named = ("add", 0, 0)
SRC, WEIGHTS, FIRST_STEP = range(3)  # places in a plan's list of arguments


class Argument(NamedTuple):
    """A factor, or the operand of a step. `value` is None where a step has none."""

    name: str
    value: Any
    sizes: tuple[int, int] = (1, 1)


class Shortcut(NamedTuple):
    """A call that came down to one product, which a like call can go straight to."""

    state: Any
    recipe: Recipe
    tensors: list[Any]  # with None for those that a call supplies


class Plan:
    """A fused product that is validated once, with its weights packed once, to be run many times.

    The arguments are those of `matmul`, but any tensor may be a `Spec`. A call supplies those, in this order: src,
    weights, bias, the post-ops' operands, dst_scale, dst_zero_point. The plan refers to its other tensors, and packs
    the weights again after they have changed.
    """

    _op = "fused.Plan"
    _may_round = False  # for a plan that was pickled without it

    def __init__(
        self,
        src: Multiplicand | Spec,
        weights: Multiplicand | Spec,
        bias: Tensor | Spec | None = None,
        *,
        post_ops: Iterable[PostOp] = (),
        dtype: TypeLike | None = None,
        dst_scale: Tensor | Spec | float | None = None,
        dst_zero_point: Multiplicand | Spec | int | None = None,
        dst_group_size: GroupSize = None,
        dropout: float | None = None,
        rounding: str = "nearest",
        quantize_src: bool = False,
        src_sums: bool = False,
        math_mode: str = "strict",
        accumulation_mode: str = "strict",
    ) -> None:
        op = self._op
        checks.check_modes(op, rounding=rounding, math_mode=math_mode, accumulation_mode=accumulation_mode)
        self._may_round = math_mode in ("bf16", "any")  # no kernel takes up what the other modes permit
        checks.check_kind(op, "src", src, True)
        checks.check_kind(op, "weights", weights, True)
        self._factors = checks.check_types(op, src, weights, quantize_src)
        self._arguments = [Argument("src", src), Argument("weights", weights)]
        self._steps: list[Named] = []
        self._sums: dict[int, Format | None] = {}  # the places of steps that read `out`, and the types that they read
        if bias is not None:
            self._add(ADD, "bias", bias)
        if dropout is not None:
            if not 0 <= dropout <= 1:
                raise ValueError(f"{op}: dropout must be between 0 and 1, got {dropout}")
            self._add(("dropout", float(dropout), 1 / (1 - float(dropout)) if dropout < 1 else 0))
        self._add_post_ops(post_ops)
        sizes = operands.group_sizes(op, "dst_group_size", dst_group_size)
        if dst_scale is not None:
            self._add(("div", 0, 0), "dst_scale", dst_scale, sizes, operands.SCALE_TYPES)
        self._stochastic, self._round_src = rounding == "stochastic", bool(quantize_src)
        self._dropout, self._src_sums = dropout is not None, bool(src_sums)
        self._format = self._default_format(src, weights) if dtype is None else format_of(op, "dtype", dtype)
        self._assumes_no_scales = dtype is None and self._format.is_integer
        if dst_zero_point is not None:
            if not self._format.is_integer:
                raise ValueError(f"{op}: dst_zero_point is for integers, but the result is {self._format.name}")
            self._add(ADD, "dst_zero_point", dst_zero_point, sizes, operands.ZERO_POINT_TYPES)
        for place, form in self._sums.items():
            if self._format.bits == 4:
                raise NotImplementedError(f"{op}: {self._arguments[place].name} cannot read {self._format.name}")
            if form is not None and form.bits != self._format.bits:
                name = self._arguments[place].name
                raise ValueError(f"{op}: {name} reads {form.name}, which is not the size of {self._format.name}")

        self._values = [argument.value for argument in self._arguments]
        self._open = [place for place, value in enumerate(self._values) if isinstance(value, Spec)]
        self._irregular = [  # operands that are not yet tensors that broadcast
            place
            for place, (_, value, sizes) in enumerate(self._arguments)
            if place >= FIRST_STEP and value is not None and (sizes != (1, 1) or not _is_tensor(value))
        ]
        self._keeps_weights = WEIGHTS not in self._open
        self._weights = WeightCache()
        shape = self._check(self._values)
        self._checked: tuple[Any, tuple[int, ...]] = (None if self._open else [], shape)  # the last call's, that is
        self._held = [value for value in self._values if isinstance(value, Multiplicand)]
        self._shortcut: Shortcut | None = None
        self._is_one_product = not (
            self._dropout or self._stochastic or self._src_sums or self._sums or self._format.bits == 4
        ) and all(isinstance(self._values[place], np.ndarray) for place in self._irregular)

    def _add(
        self, step: Named, name: str = "", value: Any = None, sizes: tuple[int, int] = (1, 1), types: Any = None
    ) -> None:
        if isinstance(value, operands.NUMBERS):
            kind = np.float64 if types is None else np.float32 if types is operands.SCALE_TYPES else np.int32
            value = operands.as_constant(self._op, name, value, kind)
        elif name and step[0] != "sum":
            checks.check_kind(self._op, name, value, types is operands.ZERO_POINT_TYPES and operands.is_bare(value))
            if types is not None:
                operands.check_type(self._op, name, value, types)
        self._steps.append(step)
        self._arguments.append(Argument(name, value, sizes))

    def _add_post_ops(self, post_ops: Iterable[PostOp]) -> None:
        for index, post_op in enumerate([post_ops] if isinstance(post_ops, PostOp) else post_ops):
            name = f"post_ops[{index}]"
            if index == checks.MOST_POST_OPS:
                raise NotImplementedError(f"{self._op}: post_ops has more than {checks.MOST_POST_OPS} entries")
            if isinstance(post_op, str | Eltwise):
                self._add((Eltwise(post_op) if isinstance(post_op, str) else post_op)._step())
            elif isinstance(post_op, Binary):
                self._add((post_op.name, 0, 0), f"{name}.operand", post_op.operand)
            elif isinstance(post_op, PRelu):
                self._add(("prelu", 0, 0), f"{name}.weight", post_op.weight)
            elif isinstance(post_op, Sum):
                form = None if post_op.dtype is None else format_of(self._op, f"{name}.dtype", post_op.dtype)
                self._sums[len(self._arguments)] = form
                self._add(("sum", float(post_op.scale), float(post_op.zero_point)), name)
            else:
                raise TypeError(f"{self._op}: {name} must be a post-op or the name of one, not {post_op!r}")

    def _default_format(self, src: Any, weights: Any) -> Format:
        """The factors' float type, or int32 where nothing can make the result fractional, or else float32."""
        if floats := [dtypes.named(form.name) for form in self._factors if form.bits > 8]:
            return FORMATS[dtypes.promote_types(floats[0], floats[-1])._name]
        unscaled = all(getattr(factor, "scale", None) is None for factor in (src, weights))
        biases = [value for name, value, _ in self._arguments[FIRST_STEP:] if name == "bias"]
        whole = len(biases) == len(self._steps) and all("int" in str(bias.dtype) for bias in biases)
        return FORMATS["int32" if unscaled and whole and all(form.is_integer for form in self._factors) else "float32"]

    def _check(self, values: list[Any]) -> tuple[int, ...]:
        """Check all that is known of the arguments, and return the result's shape."""
        shape = checks.result_shape(self._op, values[SRC], values[WEIGHTS])
        for (name, _, sizes), value in zip(self._arguments[FIRST_STEP:], values[FIRST_STEP:]):
            if value is not None:
                known = [extent for extent in value.shape if extent is not ...]
                operands.check_groups(self._op, name, known, shape, sizes)
        checks.check_nesting(self._op, values[SRC], values[WEIGHTS])
        checks.check_devices(self._op, [(argument.name, value) for argument, value in zip(self._arguments, values)])
        return shape

    def _take(self, given: tuple[Any, ...], likeness: list[Any]) -> tuple[list[Any], tuple[int, ...]]:
        """All the arguments of a call, checked unless they are like the last call's, and the result's shape."""
        if len(given) != len(self._open):
            names = ", ".join(self._arguments[place].name for place in self._open) or "no tensors"
            raise ValueError(f"{self._op}: the plan takes {names}, but the call gave {len(given)}")
        values = self._values.copy()
        for place, value in zip(self._open, given):
            values[place] = value
        known, shape = self._checked
        if likeness != known:
            for place, value in zip(self._open, given):
                name, spec, _ = self._arguments[place]
                quantized = place < FIRST_STEP or (name == "dst_zero_point" and operands.is_bare(value))
                checks.check_kind(self._op, name, value, quantized)
                checks.check_fits(self._op, name, value, spec)
                if self._assumes_no_scales and getattr(value, "scale", None) is not None:
                    raise ValueError(f"{self._op}: {name} has a scale, so the plan needs to be given a dtype")
            shape = self._check(values)
            self._checked = likeness, shape
        return values, shape

    def _kept(self, weights: Multiplicand) -> Coded | None:
        """The description of constant weights, which holds on to their packed forms until they change."""
        return self._weights.get(None, _parts_of(weights), lambda: _for_keeping(weights))

    def _regular(self, value: Any, sizes: tuple[int, int], shape: tuple[int, ...], like: Tensor) -> Tensor:
        """A number, packed codes or grouped values as a tensor that broadcasts to the result."""
        if isinstance(value, np.ndarray):
            return operands.beside(like, value)
        value = value.dequantize() if isinstance(value, QuantizedTensor) else value
        return value if sizes == (1, 1) else operands.spread(value, sizes, shape)

    def __call__(self, *given: Multiplicand, out: Tensor | None = None, seed: int | None = None) -> Any:
        """Run the product on the arguments that were left open. `out` and `seed` are as for `matmul`."""
        held = [(id(x._array), x.requires_grad) for value in self._held for x in _parts_of(value)]
        state, shortcut = (list(map(operands.likeness, given)), held, is_grad_enabled()), self._shortcut
        if shortcut is None or state != shortcut.state or out is not None or seed is not None or is_transforming():
            return self._call(given, out, seed, state)
        recipe, tensors = shortcut.recipe, shortcut.tensors.copy()
        if recipe.weights is not None and recipe.weights is not self._kept(self._values[WEIGHTS]):
            return self._call(given, out, seed, state)
        for place, value in zip(self._open, given):
            tensors[place] = value
        if isinstance(src := tensors[SRC], QuantizedTensor):
            recipe, tensors[SRC] = Recipe(src._operand(), *recipe[1:]), src.data
        return product(recipe, *tensors)[0]

    def _call(self, given: tuple[Any, ...], out: Tensor | None, seed: int | None, state: Any) -> Any:
        self._shortcut = None
        values, shape = self._take(given, state[0])
        src, weights, *rest = values
        form, recording = self._format, any(map(_needs_grad, values))
        if recording and (form.is_integer or form.bits == 4):
            if is_grad_enabled():
                with no_grad():
                    return self(*given, out=out, seed=seed)
            recording = False
        if out is not None or self._sums:
            self._read_out(out, shape, rest, operands.stored(src), recording)
        if seed is None:
            seed = draw_seed(CPU) if self._dropout or self._stochastic else 0
        elif not 0 <= (seed := operator.index(seed)) < 2**64:
            raise ValueError(f"{self._op}: seed must be from 0 to 2**64 - 1, got {seed}")
        round_src = self._round_src
        if recording:  # scales that are being learned are applied by ops
            if round_src and _needs_grad(weights):
                src, round_src = round_rows(_values_of(src), weights._operand().group(-2)), False
            src, weights = (_learnable(factor) for factor in (src, weights))

        a = None if isinstance(src, Tensor) else src._operand()
        is_shared = operands.stored(weights)._batch is None  # by all the samples, under vmap
        if self._keeps_weights and is_shared and not (recording and _needs_grad(weights)):
            b = self._kept(weights)
        else:
            b = None if isinstance(weights, Tensor) else weights._operand()
        src_data, weights_data = src if a is None else src.data, operands.stored(weights)
        for place in self._irregular:
            rest[place - FIRST_STEP] = self._regular(values[place], self._arguments[place].sizes, shape, src_data)
        steps = [(POST_OPS[name], alpha, beta) for name, alpha, beta in self._steps]
        recipe = Recipe(a, b, shape, form, steps, seed, self._stochastic, round_src, self._may_round)
        result: Any
        if recording and self._steps not in ([], [ADD]):
            result, mask = recorded_product(recipe, src_data, weights_data, rest)
        else:
            result, mask = product(recipe, src_data, weights_data, *rest)
            lasting = weights is values[WEIGHTS] and (b is None or b.kept is not None)
            if self._is_one_product and lasting and src is values[SRC] and not is_transforming():
                tensors = [None if place in self._open else x for place, x in enumerate([src, weights_data, *rest])]
                self._shortcut = Shortcut(state, recipe._replace(src=None), tensors)

        sums = [_sum_over_k(values[SRC])] if self._src_sums else []  # before `out`, which may be `src`, is written
        if form.bits == 4:
            result = QuantizedTensor(result, dtype=form.name, shape=shape)
        elif out is not None:
            result = result._copy_to(out, self._op)
        return (result, *([mask] if self._dropout else []), *sums) if sums or self._dropout else result

    def _read_out(self, out: Any, shape: tuple[int, ...], rest: list[Any], src: Tensor, recording: bool) -> None:
        if out is None:
            raise ValueError(f"{self._op}: {self._arguments[min(self._sums)].name} is a Sum, which needs out")
        checks.check_out(self._op, out, shape, self._format)
        checks.check_devices(self._op, [("src", src), ("out", out)])
        if recording or (is_grad_enabled() and out.requires_grad):
            raise RuntimeError(f"{self._op}: out= does not support automatic differentiation; use Binary('add', ...)")
        for place, form in self._sums.items():
            rest[place - FIRST_STEP] = out if form is None else out.view(dtypes.named(form.name))

    def __getstate__(self) -> dict[str, Any]:
        """A copy packs for itself: what is packed suits one instruction set only."""
        return {**self.__dict__, "_weights": None, "_checked": (None, ()), "_shortcut": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _weights=WeightCache())


@once
def _for_keeping(weights: Multiplicand) -> Coded:
    operand = plain(weights._array) if isinstance(weights, Tensor) else weights._operand()
    operand.kept = {}
    return operand


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, Spec) and value.dtype not in ("int4", "uint4"))


def _parts_of(value: Multiplicand) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else value._parts()


def _needs_grad(value: Any) -> bool:
    return (
        is_differentiated(value.data, value.scale) if isinstance(value, QuantizedTensor) else is_differentiated(value)
    )


def _values_of(factor: Multiplicand) -> Tensor:
    """A factor's values, in float64 if it is and otherwise in float32."""
    dtype = dtypes.float64 if operands.stored(factor).dtype is dtypes.float64 else dtypes.float32
    return factor.to(dtype) if isinstance(factor, Tensor) else factor.dequantize(dtype)


def _learnable(factor: Multiplicand) -> Multiplicand:
    return _values_of(factor) if isinstance(factor, QuantizedTensor) and _needs_grad(factor) else factor


def _sum_over_k(src: Multiplicand) -> Tensor:
    """Integers without a scale are summed exactly, as int64."""
    if "int" not in str(src.dtype) or getattr(src, "scale", None) is not None:
        return _values_of(src).sum(-1, True)
    return (src if isinstance(src, Tensor) else src.dequantize(dtypes.float64).long()).sum(-1, True)


class _Once(Plan):
    _op = "fused.matmul"


@functools.lru_cache(256)
def _open_plan(post_ops: tuple[PostOp, ...], *kinds: tuple[Any, Any]) -> Plan:
    """A plan for plain tensors of these shapes and types. Validation costs as much as a small product."""
    src, weights, *bias = (Spec(*kind) for kind in kinds)
    return _Once(src, weights, *bias, post_ops=post_ops)


def matmul(
    src: Multiplicand,
    weights: Multiplicand,
    bias: Tensor | None = None,
    *,
    post_ops: Iterable[PostOp] = (),
    out: Tensor | None = None,
    seed: int | None = None,
    **options: Any,
) -> Any:
    """Return `src @ weights + bias`, taken through dropout and `post_ops`, then scaled and rounded once.

    `src` is (..., M, K) and `weights` (..., K, N). Either may be a `QuantizedTensor`. The options are `Plan`'s:

    - `dtype`: the result's type, which is also that of `out`. One of 4 bits comes back as a `QuantizedTensor`.
    - `dst_scale`, `dst_zero_point`, `dst_group_size`: what is stored is `x / dst_scale + dst_zero_point`.
    - `rounding`: "nearest", with ties to even, or "stochastic".
    - `dropout`: the probability of zeroing an element. The mask of those kept is returned after the result.
    - `seed`: decides dropout and stochastic rounding. By default it is drawn from the global generator.
    - `quantize_src`: round float `src` to int8, in the groups of the weights, and multiply integers.
    - `src_sums`: return last the sums of `src` over K, shaped (..., M, 1).
    - `math_mode`, `accumulation_mode`: permission to compute less precisely.
    """
    given: Any = (src, weights) if bias is None else (src, weights, bias)
    post_ops = (post_ops,) if isinstance(post_ops, PostOp) else tuple(post_ops)
    is_plain = all([isinstance(x, Tensor) for x in given] + [isinstance(x, str) for x in post_ops])
    if is_plain and out is None and not options:
        return _open_plan(post_ops, *[(x._shape, x.dtype) for x in given])(*given, seed=seed)
    if isinstance(out, Tensor) and options.get("dtype") is None:
        options["dtype"] = out.dtype
    plan = _Once(src, weights, bias, post_ops=post_ops, **options)
    if plan._open:
        raise TypeError(f"fused.matmul: {plan._arguments[plan._open[0]].name} must be a Tensor, not Spec")
    plan._keeps_weights = plan._is_one_product = False
    return plan(out=out, seed=seed)
