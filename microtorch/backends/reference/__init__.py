"""The reference backend: every primitive in one short form that runs on NumPy and CuPy alike.

It is the test oracle for the kernels. A device subclasses it and overrides what is hot.
"""

from microtorch.backends.common.arrays import Array
from microtorch.backends.reference.elementwise.updates import Updates
from microtorch.backends.reference.fused.product import FusedProducts
from microtorch.backends.reference.linalg import LinearAlgebra
from microtorch.backends.reference.making import Making
from microtorch.backends.reference.moving import Moving
from microtorch.backends.reference.products.dense import Products
from microtorch.backends.reference.products.semirings import Semirings
from microtorch.backends.reference.reducing.normalization import Normalization
from microtorch.backends.reference.reducing.ordering import Ordering
from microtorch.backends.reference.sequences.attention import Attention
from microtorch.backends.reference.sequences.recurrent import Recurrent
from microtorch.backends.reference.sliding.convolution import Convolution
from microtorch.backends.reference.sliding.pooling import Pooling
from microtorch.backends.reference.sparse import Sparse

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
    LinearAlgebra,
    Making,
    Updates,
):
    """One base for each family."""
