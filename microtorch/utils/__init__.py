"""Loading data, and looking at models and their graphs."""

from microtorch.utils import data
from microtorch.utils.drawing import draw_graph
from microtorch.utils.summaries import summary

__all__ = ["data", "draw_graph", "summary"]
