"""Loading data, and looking at models and their graphs."""

from microtorch._missing import publish as _publish
from microtorch.utils import checkpoint, data
from microtorch.utils.drawing import draw_graph
from microtorch.utils.summaries import summary

__all__ = ["checkpoint", "data", "draw_graph", "summary"]

_publish(__name__, checkpoint.__name__, data.__name__)
