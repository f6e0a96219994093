"""What PyTorch's modules and names are here. Paths leave out the leading `torch.` or `microtorch.`.

A module that we have at the same path needs no line, and nor do its names.
"""

from typing import Any

from microtorch._stand_in.placeholders import InertBlock, false, no_keys, nothing, registering, unchanged


def _inside(package: str, modules: str) -> str:
    return " ".join(f"{package}.{name}" for name in modules.split())


# Our modules that have nothing to do with PyTorch's of the same path, if it has one.
UNRELATED = "_kernels _stand_in _transforms compiler core formulas graphs ops serialization"

# Our modules, and those of PyTorch's that take their names from them. "." is `microtorch` itself.
MODULES = {
    ".": "_C._VariableFunctionsClass functional torch",
    ". _stand_in.loading": "_tensor",
    "_stand_in.loading": "_utils serialization",
    "_stand_in.ranks distributed": "distributed distributed.constants distributed.distributed_c10d",
    "_stand_in.internals": "_tensor_str nn.modules.utils types",
    "_stand_in.flop_counter": "utils.flop_counter",
    "_stand_in.hub": "hub utils.model_zoo",
    "_stand_in.pytree": "utils._pytree",
    "_stand_in.version": "torch_version version",
    "amp": "amp.autocast_mode cpu.amp",
    "autograd core.grad_mode": "autograd.grad_mode",
    "core.hooks": "utils.hooks",
    "distributions": _inside(
        "distributions",
        """bernoulli beta binomial categorical cauchy chi2 continuous_bernoulli dirichlet exp_family exponential
        fishersnedecor gamma generalized_pareto geometric gumbel half_cauchy half_normal independent inverse_gamma
        kumaraswamy laplace lkj_cholesky log_normal logistic_normal lowrank_multivariate_normal mixture_same_family
        multinomial multivariate_normal negative_binomial normal one_hot_categorical pareto poisson relaxed_bernoulli
        relaxed_categorical studentT transformed_distribution uniform von_mises weibull wishart""",
    ),
    "_stand_in.processes": "multiprocessing multiprocessing.spawn",
    "nn.functional": "_C._nn",
    "nn": "nn.modules "
    + _inside(
        "nn.modules",
        """activation adaptive channelshuffle container distance dropout flatten fold lazy linear module
        normalization padding pixelshuffle pooling rnn sparse transformer upsampling""",
    ),
    "nn nn.modules.convolution": "nn.modules.conv",
    "nn nn.modules.losses": "nn.modules.loss",
    "nn nn.modules.normalization": "nn.modules.batchnorm nn.modules.instancenorm",
    "nn.parallel": "nn.parallel.distributed",
    "nn.utils": _inside("nn.utils", "clip_grad convert_parameters fusion init memory_format spectral_norm weight_norm"),
    "optim": _inside("optim", "adadelta adagrad adam adamax adamw asgd nadam radam rmsprop rprop sparse_adam"),
    "utils.tensorboard": "utils.tensorboard.summary utils.tensorboard.writer",
    "utils.data": _inside("utils.data", "_utils.collate _utils.worker dataloader dataset"),
}

# Single names, and what each is.
DEFINED = {
    "__version__": "_stand_in.version.__version__",
    **{
        f"nn.init.{name}": f"nn.init.{name}_"
        for name in """constant dirac eye kaiming_normal kaiming_uniform normal orthogonal sparse uniform xavier_normal
        xavier_uniform""".split()  # noqa: SIM905
    },
    "cuda.max_memory_reserved": "_stand_in.older.max_memory_allocated",
    "nn.NLLLoss2d": "nn.NLLLoss",
    "set_anomaly_enabled": "autograd.set_detect_anomaly",
    "hub.list": "_stand_in.hub._list",
    "_utils._rebuild_parameter_with_state": "_stand_in.loading._rebuild_parameter",
    "nn.modules.linear.NonDynamicallyQuantizableLinear": "nn.Linear",
    "utils.model_zoo.load_url": "_stand_in.hub.load_state_dict_from_url",
    "version.__version__": "_stand_in.version.__version__",
    "_C._disabled_torch_function_impl": "core.overriding.plain_call",
    "_C._TensorBase": "core.tensor.TensorBase",
    "nn.modules.module._EXTRA_STATE_KEY_SUFFIX": "nn.modules.state.EXTRA",
    "nn.modules.module._IncompatibleKeys": "nn.modules.module.IncompatibleKeys",
    "utils.data.dataloader._BaseDataLoaderIter": "utils.data.dataloader.Pass",
    **dict.fromkeys(
        _inside("return_types", "cummax cummin kthvalue max median min mode sort topk").split(),
        "ops.reducing.extrema.ValuesAndIndices",
    ),
}

# Our modules, and the single names of PyTorch's that they have under the same last word.
HOMES = {
    ".": """_C.Generator _C.Size _C.device _C.dtype autograd.inference_mode compiler.compile cuda.get_rng_state
        cuda.initial_seed cuda.random.get_rng_state cuda.random.set_rng_state cuda.set_rng_state nn.functional.Tensor
        random.default_generator utils.dlpack.from_dlpack""",
    "_stand_in.foreach": " ".join(
        f"_foreach_{name} _foreach_{name}_"
        for name in """abs add addcdiv addcmul clamp_max clamp_min div exp lerp log maximum minimum mul neg
        pow reciprocal rsqrt sigmoid sign sqrt sub tanh""".split()  # noqa: SIM905
    )
    + " _foreach_copy_ _foreach_max _foreach_norm _foreach_zero_",
    "_stand_in.internals": """_C._TensorMeta _C._get_default_device _C._nn._parse_to __config__.show _assert
        _assert_async _check _check_tensor_all _check_tensor_all_with _check_with _convert_indices_from_coo_to_csr
        _dynamo.utils.is_compile_supported _sample_dirichlet _shape_as_tensor amp.is_autocast_available
        backends.cpu.get_cpu_capability cuda.get_rng_state_all cuda.random.get_rng_state_all
        cuda.random.set_rng_state_all cuda.set_rng_state_all get_autocast_cpu_dtype get_autocast_gpu_dtype
        get_device_module is_autocast_cpu_enabled is_deterministic_algorithms_warn_only_enabled jit.Attribute jit.Final
        jit.annotate jit.annotations.Dict jit.annotations.List jit.annotations.Optional jit.annotations.Tuple
        nn.modules.transformer._get_activation_fn ops.load_library optim.optimizer.ParamsT optim.optimizer.required
        sym_float sym_int sym_max sym_min sym_sum typename utils.dlpack.to_dlpack""",
    "_stand_in.loading": "load storage._load_from_bytes",
    "_stand_in.older": """abs_ amp.custom_bwd amp.custom_fwd autograd.profiler.profile ceil_ clamp_ clamp_max_
        clamp_min_ cuda.amp.custom_bwd cuda.amp.custom_fwd cuda.max_memory_allocated detach_ dropout exp_ fill_ floor_
        index_put_ log_ nan_to_num_ neg_ round_ rsqrt_ set_default_tensor_type sigmoid_ sparse.DoubleTensor
        sparse.FloatTensor sparse.LongTensor sqrt_ square_ tanh_""",
    "_stand_in.saving": "save serialization.save",
    "_stand_in.processes": "multiprocessing.spawn",
    "nn.utils": "nn.utils.spectral_norm nn.utils.weight_norm",
    "_stand_in.library": "library.CustomOpDef library.custom_op library.register_autograd",
    "_stand_in.wrappers": "nn.DataParallel nn.attention.SDPBackend nn.parallel.DataParallel",
    "autograd": "is_anomaly_enabled",
    "core.grad_mode": "is_inference_mode_enabled",
    "overrides": "_C.DisableTorchFunction _C.DisableTorchFunctionSubclass",
    "profiler": "autograd.profiler.record_function",
}

# Names whose absence cannot change a result, by what stands for them. docs/unedited.md lists them.
INERT: dict[Any, str] = {
    unchanged: """_dynamo.allow_in_graph _dynamo.assume_constant_result _dynamo.disable compiler.allow_in_graph
        compiler.assume_constant_result compiler.disable fx.wrap jit._overload jit._overload_method
        jit._script_if_tracing jit.export jit.ignore jit.interface jit.script jit.script_if_tracing jit.script_method
        jit.unused""",
    false: """_C._are_functorch_transforms_active _dynamo.is_compiling autograd._profiler_enabled
        backends.mkl.is_available backends.mkldnn.is_available backends.mps.is_macos_or_newer compiler.is_compiling
        compiler.is_dynamo_compiling compiler.is_exporting distributed.is_nccl_available
        distributed.is_torchelastic_launched distributed.rpc.is_available jit.is_scripting
        jit.is_tracing mps.is_available mtia.is_available onnx.is_in_onnx_export profiler.kineto_available
        utils._python_dispatch.is_traceable_wrapper_subclass xpu.is_available""",
    nothing: """_C._get_tracing_state _C._log_api_usage_once _dynamo.graph_break _dynamo.mark_dynamic
        _dynamo.mark_static _dynamo.mark_static_address _dynamo.maybe_mark_dynamic _dynamo.reset
        backends.cuda.enable_cudnn_sdp backends.cuda.enable_flash_sdp backends.cuda.enable_math_sdp
        backends.cuda.enable_mem_efficient_sdp backends.cudnn.version backends.mha.set_fastpath_enabled
        compiler.cudagraph_mark_step_begin compiler.reset cpu.synchronize cuda.ipc_collect cuda.nvtx.range_pop
        cuda.nvtx.range_push cuda.reset_max_memory_allocated cuda.reset_peak_memory_stats mps.empty_cache
        mps.manual_seed multiprocessing.set_sharing_strategy onnx.register_custom_op_symbolic set_num_interop_threads
        set_warn_always xpu.empty_cache xpu.manual_seed xpu.manual_seed_all""",
    no_keys: "_C.DispatchKeySet",
    registering: "library.register_fake onnx.symbolic_helper.parse_args",
    InertBlock: """_dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex _dynamo.config.patch
        autograd.graph.save_on_cpu autograd.profiler.emit_nvtx autograd.set_multithreading_enabled
        backends.cuda.sdp_kernel backends.cudnn.flags backends.mkldnn.flags cuda.nvtx.range distributed.tensor.Partial
        distributed.tensor.Replicate distributed.tensor.Shard jit.optimized_execution nn.attention.sdpa_kernel""",
}

# Names that exist, and raise when they are called. In a family, that is every name and module that is not listed above.
REFUSING = """Event PyTorchFileReader ScriptModule Stream SymBool SymFloat SymInt complex32 cuda.BoolTensor
    cuda.ByteTensor cuda.DoubleTensor cuda.FloatTensor cuda.HalfTensor cuda.IntTensor cuda.LongTensor cuda.StreamContext
    cuda.get_device_properties cuda.memory_summary distributed.DeviceMesh distributed.FileStore distributed.ProcessGroup
    distributed.TCPStore distributed.all_to_all_single distributed.get_process_group_ranks distributed.irecv
    distributed.isend distributed.recv distributed.reduce_scatter distributed.reduce_scatter_tensor distributed.send
    onnx.ONNXProgram profiler.ProfilerAction profiler.schedule profiler.tensorboard_trace_handler
    quasirandom.SobolEngine utils.data.dataloader._MultiProcessingDataLoaderIter"""
REFUSING_FAMILIES = """_C _custom_ops _dynamo _higher_order_ops _inductor _prims_common _subclasses ao autograd.graph
    autograd.profiler classes distributed._composable distributed._functional_collectives distributed._tensor
    distributed.algorithms distributed.checkpoint distributed.device_mesh distributed.elastic distributed.fsdp
    distributed.nn distributed.optim distributed.tensor export futures fx jit library mps nested nn.attention
    nn.common_types nn.intrinsic nn.quantized onnx.symbolic_helper onnx.symbolic_opset11 ops quantization
    utils._python_dispatch utils.cpp_extension xpu"""
