"""What a product's epilogue can do to its sums, by oneDNN's names.

A post-op's formula takes the sums, then its operand if it has one, then as many of `alpha` and `beta` as it needs.
"""

from microtorch.formulas import activations, arithmetic, elementary
from microtorch.formulas.formula import TABLE, Formula, define

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
ACTIVATIONS = {
    name: each
    for name, each in vars(activations).items()
    if isinstance(each, Formula) and each.body and each.body.__module__ == activations.__name__ and name[0] != "_"
    if len(each.variables) == 1
}

POST_OPS: dict[str, Formula] = {
    **ACTIVATIONS,
    **{name: TABLE[name] for name in ("tanh", "abs", "exp", "log", "sqrt", "square", "round", "prelu")},
    **{name: TABLE[name] for name in ("add", "sub", "mul", "div", *COMPARISONS)},
    "logistic": activations.sigmoid,
    "gelu_erf": activations.gelu,
    "clip": arithmetic.clamp,
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
    "swish": define("swish", lambda x, *, alpha: x * activations.sigmoid(alpha * x)),
    "soft_relu": define("soft_relu", lambda x, *, alpha: activations.logsigmoid(-(alpha * x)) / -alpha),
    "hardsigmoid": (ramp := define("ramp", lambda x, *, alpha, beta: arithmetic.clamp(alpha * x + beta, 0, 1))),
    "hardswish": define("times_ramp", lambda x, *, alpha, beta: x * ramp(x, alpha, beta)),
    "linear": define("affine", lambda x, *, alpha, beta: alpha * x + beta),
    "pow": define("scaled_power", lambda x, *, alpha, beta: alpha * elementary.pow_(x, beta)),
    "sum": define("add_shifted", lambda x, *, before, alpha, beta: x + alpha * (before - beta)),
    "dropout": define("dropout", lambda x, *, noise, p, scale: arithmetic.where(noise >= p, x * scale, 0)),
}
