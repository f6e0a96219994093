"""The ops: a family to a folder, forward beside gradient. Importing them gives Tensor its methods.

These are the ones that every program needs. `_lazy.py` lists the rest.
"""

from microtorch.ops.elementwise.arithmetic import *
from microtorch.ops.elementwise.comparison import *
from microtorch.ops.elementwise.complex_parts import *
from microtorch.ops.making.creation import *
from microtorch.ops.moving import conversion, mutation
from microtorch.ops.moving.broadcasting import *
from microtorch.ops.moving.indexing import *
from microtorch.ops.moving.joining import *
from microtorch.ops.moving.views import *
from microtorch.ops.objects import subclassing
from microtorch.ops.objects.exchange import *
from microtorch.ops.objects.printing import *
from microtorch.ops.objects.protocols import *
from microtorch.ops.products import *
from microtorch.ops.reducing.reductions import *
