"""Maps from the real numbers onto a constraint's set: `biject_to` for densities, `transform_to` for optimisation."""

from collections.abc import Callable
from typing import Any

from microtorch.core.tensor import type_name
from microtorch.distributions import constraints, transforms
from microtorch.distributions.constraints import Constraint
from microtorch.distributions.transforms import AffineTransform, ComposeTransform, ExpTransform, Transform

__all__ = ["ConstraintRegistry", "biject_to", "transform_to"]


class ConstraintRegistry:
    """Called with a constraint, it returns the transform that was registered for that class of them."""

    def __init__(self) -> None:
        self._registry: dict[type, Callable[[Any], Transform]] = {}

    def register(self, constraint: Constraint | type[Constraint], factory: Any = None) -> Any:
        """Let `factory(constraint)` make the transform for this class of constraints. It is also a decorator."""
        kind = type(constraint) if isinstance(constraint, Constraint) else constraint
        if not (isinstance(kind, type) and issubclass(kind, Constraint)):
            raise TypeError(f"register: expected a Constraint or a class of them, got {type_name(constraint)}")
        if factory is None:
            return lambda factory: self.register(kind, factory)
        self._registry[kind] = factory
        return factory

    def __call__(self, constraint: Constraint) -> Transform:
        if type(constraint) not in self._registry:
            raise NotImplementedError(f"no transform is registered for {type(constraint).__name__} constraints")
        return self._registry[type(constraint)](constraint)


def _onto_interval(interval: Any) -> Transform:
    low, high = interval.lower_bound, interval.upper_bound
    if isinstance(low, int | float) and isinstance(high, int | float) and (low, high) == (0, 1):
        return transforms.SigmoidTransform()
    return ComposeTransform([transforms.SigmoidTransform(), AffineTransform(low, high - low)])


def _with_what_both_have() -> ConstraintRegistry:
    onto = ConstraintRegistry()
    onto.register(constraints.real, lambda _: transforms.identity_transform)
    for above in constraints.greater_than, constraints.greater_than_eq:
        onto.register(above, lambda c: ComposeTransform([ExpTransform(), AffineTransform(c.lower_bound, 1)]))
    onto.register(
        constraints.less_than, lambda c: ComposeTransform([ExpTransform(), AffineTransform(c.upper_bound, -1)])
    )
    onto.register(constraints.interval, _onto_interval)
    onto.register(constraints.half_open_interval, _onto_interval)
    onto.register(constraints.corr_cholesky, lambda _: transforms.CorrCholeskyTransform())
    onto.register(constraints.cat, lambda c: transforms.CatTransform(map(onto, c.cseq), c.dim, c.lengths))
    onto.register(constraints.stack, lambda c: transforms.StackTransform(map(onto, c.cseq), c.dim))
    onto.register(
        constraints.independent,
        lambda c: transforms.IndependentTransform(onto(c.base_constraint), c.reinterpreted_batch_ndims),
    )
    return onto


biject_to, transform_to = _with_what_both_have(), _with_what_both_have()
biject_to.register(constraints.simplex, lambda _: transforms.StickBreakingTransform())
transform_to.register(constraints.simplex, lambda _: transforms.SoftmaxTransform())
transform_to.register(constraints.lower_cholesky, lambda _: transforms.LowerCholeskyTransform())
transform_to.register(constraints.positive_definite, lambda _: transforms.PositiveDefiniteTransform())
transform_to.register(constraints.positive_semidefinite, lambda _: transforms.PositiveDefiniteTransform())
