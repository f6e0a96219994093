"""The ops: a family to a folder, forward beside gradient. Importing them gives Tensor its methods."""

from microtorch.ops.aliases import *
from microtorch.ops.elementwise.activations import *
from microtorch.ops.elementwise.arithmetic import *
from microtorch.ops.elementwise.bounds import *
from microtorch.ops.elementwise.comparison import *
from microtorch.ops.elementwise.complex_parts import *
from microtorch.ops.elementwise.elementary import *
from microtorch.ops.making.creation import *
from microtorch.ops.making.distributions import *
from microtorch.ops.making.sampling import *
from microtorch.ops.making.typed import *
from microtorch.ops.moving import conversion, mutation
from microtorch.ops.moving.broadcasting import *
from microtorch.ops.moving.diagonals import *
from microtorch.ops.moving.gathering import *
from microtorch.ops.moving.indexing import *
from microtorch.ops.moving.joining import *
from microtorch.ops.moving.rearranging import *
from microtorch.ops.moving.views import *
from microtorch.ops.objects import subclassing
from microtorch.ops.objects.exchange import *
from microtorch.ops.objects.printing import *
from microtorch.ops.objects.protocols import *
from microtorch.ops.products import *
from microtorch.ops.reducing.counting import *
from microtorch.ops.reducing.extrema import *
from microtorch.ops.reducing.ordering import *
from microtorch.ops.reducing.reductions import *
from microtorch.ops.reducing.scans import *
from microtorch.ops.reducing.softmax import *
from microtorch.ops.reducing.statistics import *
from microtorch.ops.sliding.convolution import *
