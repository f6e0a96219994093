"""The reference backend: every primitive in one short form that runs on NumPy and CuPy alike.

It is the test oracle for the kernels. A device subclasses it and overrides what is hot.
"""

from microtorch.backends.reference.arrays import Array
from microtorch.backends.reference.attention import Attention
from microtorch.backends.reference.convolution import Convolution
from microtorch.backends.reference.fused import FusedProducts
from microtorch.backends.reference.moving import Moving
from microtorch.backends.reference.normalization import Normalization
from microtorch.backends.reference.ordering import Ordering
from microtorch.backends.reference.pooling import Pooling
from microtorch.backends.reference.products import Products
from microtorch.backends.reference.recurrent import Recurrent
from microtorch.backends.reference.sampling import Sampling
from microtorch.backends.reference.semirings import Semirings
from microtorch.backends.reference.sparse import Sparse
from microtorch.backends.reference.updates import Updates

__all__ = ["Array", "Backend"]


class Backend(
    FusedProducts,
    Semirings,
    Convolution,
    Pooling,
    Attention,
    Recurrent,
    Normalization,
    Moving,
    Sparse,
    Ordering,
    Products,
    Sampling,
    Updates,
):
    """One base for each family."""
