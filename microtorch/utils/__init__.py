"""Loading data, and looking at models and their graphs."""

from microtorch._missing import publish as _publish
from microtorch.utils import data
from microtorch.utils.drawing import draw_graph
from microtorch.utils.summaries import summary

__all__ = ["data", "draw_graph", "summary"]

_publish(__name__, data.__name__)
