"""What all distributions share: shapes, validation, expanding, and methods that are written as formulas."""

import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, attrgetter
from typing import Any, Self

from microtorch.autograd import grad
from microtorch.core import dtypes
from microtorch.core.attributes import Size
from microtorch.core.grad_mode import enable_grad, no_grad
from microtorch.core.tensor import Tensor, describe, is_grad_enabled, type_name
from microtorch.distributions import constraints
from microtorch.distributions.utils import _standard_normal, _sum_rightmost, broadcast_all, lazy_property
from microtorch.formulas.formula import Function
from microtorch.ops.elementwise.pointwise import parameters_of, pointwise, require
from microtorch.ops.making.sampling import follows_pytorch, rand

__all__ = ["Distribution", "ExponentialFamily"]

Shape = Sequence[int]
Value = Tensor | float
SCALAR = Size()


def _absent(name: str, description: str) -> Any:
    def refuse(self: "Distribution") -> None:
        raise self._lacks(name)

    return property(refuse, doc=description)


class Distribution:
    """A batch of distributions over tensors of `event_shape`. A sample has `sample_shape + batch_shape + event_shape`.

    Unless `validate_args` is False, parameters and values that lie outside their constraints raise a ValueError.
    """

    has_rsample = False
    has_enumerate_support = False
    _validate_args = __debug__
    _parts: tuple[str, ...] = ()  # the attributes that are distributions themselves
    arg_constraints = _absent("arg_constraints", "The constraint on each parameter, by name.")
    support = _absent("support", "The constraint on samples.")
    mean = _absent("mean", "The expected value.")
    mode = _absent("mode", "The likeliest value.")
    variance = _absent("variance", "The variance of each element.")

    def __init__(
        self, batch_shape: Shape = SCALAR, event_shape: Shape = SCALAR, validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        for name, constraint in (self._declared("arg_constraints") or {}).items() if self._validate_args else ():
            is_pending = name not in vars(self) and isinstance(getattr(type(self), name, None), lazy_property)
            if not (is_pending or constraints.is_dependent(constraint)):
                self._enforce(name, getattr(self, name), constraint)

    def _start(self, validate_args: bool | None, **parameters: Value) -> None:
        """Construct a distribution over numbers, from parameters that broadcast."""
        values = broadcast_all(*parameters.values())
        vars(self).update(zip(parameters, values))
        Distribution.__init__(self, values[0]._shape, SCALAR, validate_args)

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Say whether distributions validate when their `validate_args` is None. They do at first."""
        if value not in (True, False):
            raise ValueError(f"set_default_validate_args: expected True or False, got {value!r}")
        Distribution._validate_args = value

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}")

    def _declared(self, name: str) -> Any:
        try:
            return getattr(self, name)
        except NotImplementedError as error:
            warnings.warn(f"{error}, so it is not validated; define it, or pass validate_args=False", stacklevel=3)

    def _enforce(self, name: str, value: Any, constraint: constraints.Constraint) -> None:
        if not isinstance(value, Tensor):
            (value,) = broadcast_all(value)
        # It makes no difference here which elements belong to one event.
        is_grouped = type(constraint) is constraints.independent and value.ndim >= constraint.event_dim
        holds = (constraint.base_constraint if is_grouped else constraint).check(value)  # type: ignore[attr-defined]
        try:
            require(type(self).__name__, holds, f"a valid {name}")
        except RuntimeError as error:
            text = f"{type(self).__name__}: expected {name}, {describe(value)}, to satisfy the constraint {constraint}"
            raise ValueError(f"{text}, but found invalid values:\n{value}") from error

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ValueError(f"{type(self).__name__}: the value must be a Tensor, not {type_name(value)}")
        got, event, whole = value._shape, self._event_shape, (*self._batch_shape, *self._event_shape)
        if got != whole and (
            got[len(got) - len(event) :] != event or any(1 != m != n != 1 for m, n in zip(got[::-1], whole[::-1]))
        ):
            shapes = f"batch shape {tuple(self._batch_shape)} and event shape {tuple(event)}"
            raise ValueError(f"{type(self).__name__}: the value, {describe(value)}, does not fit {shapes}")
        if (support := self._declared("support")) is not None:
            self._enforce("value", value, support)

    def _checked(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return value

    @property
    def batch_shape(self) -> Size:
        """The shape of the batch of distributions."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one draw from one distribution."""
        return self._event_shape

    @property
    def stddev(self) -> Tensor:
        """The square root of the variance."""
        return self.variance.sqrt()

    def _extended_shape(self, sample_shape: Shape = SCALAR) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _normal(self, sample_shape: Shape, like: Tensor) -> Tensor:
        return _standard_normal(self._extended_shape(sample_shape), like.dtype, like.device)

    def _uniform(self, sample_shape: Shape, like: Tensor) -> Tensor:
        """Numbers strictly between 0 and 1, of 32 bits at least, since 16 would cut off a distribution's tails."""
        dtype = dtypes.promote_types(like.dtype, dtypes.float32)
        shares = rand(self._extended_shape(sample_shape), dtype=dtype, device=like.device)
        return shares.clamp_(min=dtypes.finfo(dtype).eps / 4)

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        if _instance is None and type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            raise self._lacks("expand(), which a class with a constructor of its own must define")
        return self.__new__(type(self)) if _instance is None else _instance

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        """Return the same distributions as a larger batch. No parameter is copied."""
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("microtorch."))
        if ours in (Distribution, ExponentialFamily):
            raise self._lacks("expand()")
        new, rank = self._get_checked_instance(ours, _instance), len(self._batch_shape)
        tables = [self.arg_constraints, *(vars(cls).get("arg_constraints") for cls in type(self).__mro__)]
        parameters = {name for table in tables if isinstance(table, dict) for name in table}  # its bases' too
        expanded: dict[str, Any] = {"_batch_shape": Size(batch_shape)}
        for name, x in vars(self).items():
            if name in self._parts:  # whose batch may have more dimensions at its end
                expanded[name] = x.expand((*batch_shape, *self._rest_of(x)))
            elif name in parameters and isinstance(x, Tensor):
                expanded[name] = x.expand((*batch_shape, *x._shape[rank:]))
        vars(new).update(vars(self) | expanded | vars(new))
        return new

    def _rest_of(self, part: "Distribution") -> Shape:
        return part._batch_shape[len(self._batch_shape) :]

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        """Draw samples, with no history."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        """Draw samples through which gradients reach the parameters. `has_rsample` says whether that can be done."""
        raise self._lacks("rsample()")

    def sample_n(self, n: int) -> Tensor:
        """Return `sample((n,))`."""
        return self.sample((n,))

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the logarithm of each event's density, or of its probability."""
        raise self._lacks("log_prob()")

    def cdf(self, value: Tensor) -> Tensor:
        """Return the probability of a sample no greater than `value`."""
        raise self._lacks("cdf()")

    def icdf(self, value: Tensor) -> Tensor:
        """Return the inverse of `cdf`."""
        raise self._lacks("icdf()")

    def entropy(self) -> Tensor:
        """Return each distribution's entropy, in nats."""
        raise self._lacks("entropy()")

    def perplexity(self) -> Tensor:
        """Return the exponential of the entropy."""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Return all possible values, along a new first dimension. Without `expand`, the batch's have size 1."""
        values = self._all_values()
        values = values.view(len(values), *[1] * len(self._batch_shape), *self._event_shape)
        return values.expand(self._extended_shape((len(values),))) if expand else values

    def _all_values(self) -> Tensor:
        raise self._lacks("enumerate_support()")

    def __repr__(self) -> str:
        known = {name: vars(self)[name] for name in self.arg_constraints if name in vars(self)}
        shown = {name: x.shape if isinstance(x, Tensor) and x.numel() != 1 else x for name, x in known.items()}
        parts = [f"{name}: {x}" for name, x in shown.items()] + [repr(getattr(self, name)) for name in self._parts]
        return f"{type(self).__name__}({', '.join(parts)})"


class ExponentialFamily(Distribution):
    """A family of densities `exp(<t(x), theta> - F(theta) + k(x))`, whose entropy and divergences follow from `F`.

    A subclass defines `_natural_params` (theta), `_log_normalizer` (F) and `_mean_carrier_measure` (the mean of k).
    """

    _natural_params = _absent("_natural_params", "")
    _mean_carrier_measure = _absent("_mean_carrier_measure", "")

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        raise self._lacks("_log_normalizer()")

    def _expected_exponent(self, other: "ExponentialFamily") -> Tensor:
        """The mean under this distribution of the other's `<t(x), theta> - F(theta)`. That of `t` is F's gradient."""
        records = is_grad_enabled() and any(x.requires_grad for x in self._natural_params)
        with enable_grad():
            own = [x.clone().requires_grad_() for x in self._natural_params]
            means = grad(self._log_normalizer(*own).sum(), own, create_graph=records)
        theirs, rank = other._natural_params, len(self._batch_shape)
        products = [_sum_rightmost(mean * theta, mean.ndim - rank) for mean, theta in zip(means, theirs)]
        return reduce(add, products) - other._log_normalizer(*theirs)

    def entropy(self) -> Tensor:
        return -self._expected_exponent(self) - self._mean_carrier_measure


class Invertible(Distribution):
    """A distribution that is sampled through `icdf`."""

    has_rsample = True
    _pytorch_draws_doubles = False  # whatever the dtype

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        like = getattr(self, next(iter(self.arg_constraints)))
        if self._pytorch_draws_doubles and follows_pytorch():
            return self.icdf(self._uniform(sample_shape, like.double())).to(like.dtype)
        result = self.icdf(self._uniform(sample_shape, like))
        return result.to(like.dtype) if like.dtype.itemsize == 2 and like.dtype.is_floating_point else result


class _ClosedForm:
    def __init__(self, body: Function) -> None:
        self.body = body

    def __set_name__(self, owner: type, name: str) -> None:
        function, names = pointwise(f"{name}_of_{owner.__name__.lower()}", self.body), parameters_of(self.body)
        attributes, inherited = [each for each in names if each != "value"], getattr(Distribution, name, None)

        def statistic(self: Distribution) -> Tensor:
            return function(*[getattr(self, each) for each in attributes])

        def at(self: Distribution, value: Tensor) -> Tensor:
            if self._validate_args and name != "icdf":
                self._validate_sample(value)
            return function(value, *[getattr(self, each) for each in attributes])

        method: Callable[..., Tensor] = at if "value" in names else statistic
        method.__name__ = name
        setattr(owner, name, property(method) if isinstance(inherited, property) else method)


def closed_form(body: Function) -> Any:
    """A method or a property that is one formula, of `value` if it takes one, and then of attributes by their names."""
    return _ClosedForm(body)


def alias(path: str) -> Any:
    """A property that gives another attribute, or with a dot one of a part's."""
    get = attrgetter(path)  # a property would take its docstring
    return property(lambda self: get(self))


def constant(value: float, like: str) -> Any:
    """A property that is one number throughout, such as an undefined mean."""
    return property(lambda self: getattr(self, like).new_full(self._extended_shape(), value))
