"""Finding and managing a GPU. CuPy is imported when the first of these functions needs it."""

from microtorch._missing import publish as _publish
from microtorch.backends import OutOfMemoryError as OutOfMemoryError
from microtorch.cuda import amp
from microtorch.cuda.devices import *
from microtorch.cuda.graphs import (
    CUDAGraph as CUDAGraph,
    graph as graph,
    is_current_stream_capturing as is_current_stream_capturing,
)
from microtorch.cuda.streams import (
    Event as Event,
    Stream as Stream,
    current_stream as current_stream,
    default_stream as default_stream,
    stream as stream,
)

_publish(__name__)
