"""Layers, losses, and the Module that holds them."""

from microtorch._missing import publish as _publish
from microtorch.nn import functional, init, parallel, utils
from microtorch.nn.modules.activations import *
from microtorch.nn.modules.adaptive import *
from microtorch.nn.modules.attention import *
from microtorch.nn.modules.containers import *
from microtorch.nn.modules.convolution import *
from microtorch.nn.modules.dropout import *
from microtorch.nn.modules.embedding import *
from microtorch.nn.modules.lazy import *
from microtorch.nn.modules.linear import *
from microtorch.nn.modules.losses import *
from microtorch.nn.modules.module import Module as Module
from microtorch.nn.modules.normalization import *
from microtorch.nn.modules.pooling import *
from microtorch.nn.modules.recurrent import *
from microtorch.nn.modules.shapes import *
from microtorch.nn.modules.sparse_linear import *
from microtorch.nn.modules.synchronized import *
from microtorch.nn.modules.transformer import *
from microtorch.nn.parameter import (
    Buffer as Buffer,
    Parameter as Parameter,
    UninitializedBuffer as UninitializedBuffer,
    UninitializedParameter as UninitializedParameter,
)

_publish(__name__, functional.__name__, init.__name__, utils.__name__)
