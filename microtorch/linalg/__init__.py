"""Linear algebra on batches of matrices, real or complex, with gradients to any order."""

from microtorch._missing import publish as _publish
from microtorch.linalg import elimination, norms, orthogonal, products, spectra, triangular
from microtorch.linalg.checks import LinAlgError
from microtorch.linalg.elimination import *
from microtorch.linalg.norms import *
from microtorch.linalg.orthogonal import *
from microtorch.linalg.products import *
from microtorch.linalg.spectra import *
from microtorch.linalg.triangular import *
from microtorch.ops.products import matmul

__all__ = ["LinAlgError", "matmul"]
__all__ += elimination.__all__
__all__ += norms.__all__
__all__ += orthogonal.__all__
__all__ += products.__all__
__all__ += spectra.__all__
__all__ += triangular.__all__

_publish(__name__)
