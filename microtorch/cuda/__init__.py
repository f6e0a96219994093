"""Finding and managing a GPU. CuPy is imported when the first of these functions needs it."""

from microtorch.backends import OutOfMemoryError
from microtorch.cuda import amp
from microtorch.cuda.devices import *
from microtorch.cuda.graphs import CUDAGraph, graph, is_current_stream_capturing
from microtorch.cuda.streams import Event, Stream, current_stream, default_stream, stream
