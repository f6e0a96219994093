"""Computing gradients, defining your own, and checking them."""

from microtorch._missing import publish
from microtorch.autograd import forward_ad, function, functional, transforming
from microtorch.autograd.anomaly import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from microtorch.autograd.checking import GradcheckError, gradcheck, gradgradcheck
from microtorch.autograd.function import Function
from microtorch.autograd.gradients import backward, grad
from microtorch.autograd.variable import Variable
from microtorch.core.grad_mode import enable_grad, no_grad, set_grad_enabled

__all__ = [
    "Function", "GradcheckError", "Variable", "backward", "detect_anomaly", "enable_grad", "forward_ad", "function",
    "functional", "grad", "gradcheck", "gradgradcheck", "is_anomaly_enabled", "no_grad", "set_detect_anomaly",
    "set_grad_enabled",
]  # fmt: skip

publish(__name__, forward_ad.__name__, functional.__name__)
