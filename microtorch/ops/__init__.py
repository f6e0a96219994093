"""The ops: one family a file, forward beside gradient. Importing them gives Tensor its methods."""

from microtorch.ops import conversion, mutation, subclassing
from microtorch.ops.activations import *
from microtorch.ops.aliases import *
from microtorch.ops.arithmetic import *
from microtorch.ops.broadcasting import *
from microtorch.ops.comparison import *
from microtorch.ops.complex_parts import *
from microtorch.ops.convolution import *
from microtorch.ops.counting import *
from microtorch.ops.creation import *
from microtorch.ops.diagonals import *
from microtorch.ops.distributions import *
from microtorch.ops.elementary import *
from microtorch.ops.exchange import *
from microtorch.ops.extrema import *
from microtorch.ops.gathering import *
from microtorch.ops.indexing import *
from microtorch.ops.joining import *
from microtorch.ops.ordering import *
from microtorch.ops.printing import *
from microtorch.ops.products import *
from microtorch.ops.protocols import *
from microtorch.ops.rearranging import *
from microtorch.ops.reductions import *
from microtorch.ops.sampling import *
from microtorch.ops.scans import *
from microtorch.ops.softmax import *
from microtorch.ops.statistics import *
from microtorch.ops.typed import *
from microtorch.ops.views import *
