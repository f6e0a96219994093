"""The reference backend: every primitive in one short form that runs on NumPy and CuPy alike.

It is the test oracle for the kernels. A device subclasses it and overrides what is hot.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from microtorch.backends.arrays import Array
from microtorch.backends.products import Products
from microtorch.backends.reductions import Reductions
from microtorch.backends.sampling import Sampling
from microtorch.backends.updates import Updates

__all__ = ["Array", "Backend"]


class Backend(
    Products,
    Reductions,
    Sampling,
    Updates,
):
    if TYPE_CHECKING:  # each formula is an attribute

        def __getattr__(self, name: str) -> Callable[..., Array]: ...
