"""What PyTorch's modules and names are here. Paths leave out the leading `torch.` or `microtorch.`.

A module that we have at the same path needs no line, and nor do its names.
"""

from typing import Any

from microtorch._stand_in.placeholders import InertBlock, false, nothing, registering, unchanged


def _inside(package: str, modules: str) -> str:
    return " ".join(f"{package}.{name}" for name in modules.split())


# Our modules that have nothing to do with PyTorch's of the same path, if it has one.
UNRELATED = "_kernels _stand_in _transforms compiler core formulas graphs ops serialization"

# Our modules, and those of PyTorch's that take their names from them. "." is `microtorch` itself.
MODULES = {
    ".": "_tensor functional",
    "_stand_in.hub": "hub utils.model_zoo",
    "_stand_in.pytree": "utils._pytree",
    "_stand_in.version": "torch_version version",
    "amp": "amp.autocast_mode cpu.amp",
    "autograd core.grad_mode": "autograd.grad_mode",
    "distributed": "distributed.distributed_c10d",
    "distributions": _inside(
        "distributions",
        """bernoulli beta binomial categorical cauchy chi2 continuous_bernoulli dirichlet exp_family exponential
        fishersnedecor gamma generalized_pareto geometric gumbel half_cauchy half_normal independent inverse_gamma
        kumaraswamy laplace lkj_cholesky log_normal logistic_normal lowrank_multivariate_normal mixture_same_family
        multinomial multivariate_normal negative_binomial normal one_hot_categorical pareto poisson relaxed_bernoulli
        relaxed_categorical studentT transformed_distribution uniform von_mises weibull wishart""",
    ),
    "nn": "nn.modules "
    + _inside(
        "nn.modules",
        """activation adaptive batchnorm channelshuffle container conv distance dropout flatten fold instancenorm lazy
        linear loss module normalization padding pixelshuffle pooling rnn sparse transformer upsampling""",
    ),
    "nn.parallel": "nn.parallel.distributed",
    "nn.utils": _inside("nn.utils", "clip_grad convert_parameters fusion init memory_format"),
    "optim": _inside("optim", "adadelta adagrad adam adamax adamw asgd nadam radam rmsprop rprop sparse_adam"),
    "utils.data": _inside("utils.data", "_utils.collate _utils.worker dataloader dataset"),
}

# Single names, and what each is.
DEFINED = {
    "__version__": "_stand_in.version.__version__",
    "hub.list": "_stand_in.hub._list",
    "utils.model_zoo.load_url": "_stand_in.hub.load_state_dict_from_url",
    "version.__version__": "_stand_in.version.__version__",
}

# Names whose absence cannot change a result, by what stands for them. docs/unedited.md lists them.
INERT: dict[Any, str] = {
    unchanged: """_dynamo.allow_in_graph _dynamo.disable compiler.allow_in_graph compiler.assume_constant_result
        compiler.disable fx.wrap jit.export jit.ignore jit.interface jit.script jit.script_if_tracing jit.unused""",
    false: """_dynamo.is_compiling compiler.is_compiling compiler.is_dynamo_compiling compiler.is_exporting
        jit.is_scripting jit.is_tracing mps.is_available xpu.is_available""",
    nothing: "_C._log_api_usage_once _dynamo.graph_break _dynamo.mark_dynamic _dynamo.reset compiler.reset",
    registering: "library.register_fake",
    InertBlock: "jit.optimized_execution",
}

# Names that exist, and raise when they are called. In a family, that is every name and module that is not listed above.
REFUSING = "nn.DataParallel"
REFUSING_FAMILIES = "_C _dynamo _inductor ao export fx jit library ops quantization"
