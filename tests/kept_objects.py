"""An object of every public kind that users keep in files, and a use of each that gives numbers.

tools/write_release_fixtures.py has a release write these down, and test_release_fixtures.py opens them again. Their
pickles name this module and their numbers follow from it, so add cases freely, but never change one.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from io import BytesIO
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

import microtorch as mt
from microtorch import contraction, distributions, fused, linalg, nn, optim, quant
from microtorch.distributions import constraints
from microtorch.nn import functional as F
from microtorch.nn.utils import parametrizations, parametrize, prune, rnn
from microtorch.optim import lr_scheduler, swa_utils
from microtorch.utils import data


class Case(NamedTuple):
    make: Callable[[], Any]
    use: Callable[[Any], Any] = lambda value: value
    saved_as: str | None = None  # in a checkpoint: by its "state", as a "value", or not at all


CASES: dict[str, Case] = {}  # the first word of a name is the public name of what the case covers


def wave(*shape):
    """Numbers that do not depend on any generator."""
    return mt.tensor(np.sin(1.7 * np.arange(1, math.prod(shape) + 1)).reshape(shape), dtype=mt.float32)


def plain(value):
    """A result as a flat list of numbers and strings."""
    if isinstance(value, mt.Tensor):
        dense = value.detach().to_dense()
        numbers = mt.view_as_real(dense) if dense.is_complex() else dense.double()
        kind = f"{type(value).__name__} {value.dtype} {value.layout} {tuple(value.shape)} {value.requires_grad}"
        return [kind, *(float(f"{x:.8g}") for x in numbers.flatten().tolist())]
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return [type(value).__name__, *(x for item in items for x in plain(item))]
    return [value if type(value) in (int, float) else str(value)]


def outcome(name, value):
    mt.manual_seed(1)
    return plain(CASES[name].use(value))


def parts_of(value):
    return value if isinstance(value, tuple) else (value,)


# Modules


def forward_and_backward(inputs, module):
    module.zero_grad()
    result = first = module(*inputs())
    while isinstance(first, tuple):
        first = first[0]
    if first.requires_grad:
        (first * wave(*first.shape)).sum().backward()
    return result, [None if p.grad is None else p.grad.to_dense().flatten()[:3] for p in module.parameters()]


def add_module(name, make, *shapes, inputs=None):
    inputs = inputs or (lambda: [wave(*shape) for shape in shapes])
    CASES[name] = Case(make, partial(forward_and_backward, inputs), "state")


def add_layers(names, arguments, *shapes, inputs=None, **options):
    for name in names.split():
        add_module(f"nn.{name}", partial(getattr(nn, name), *arguments, **options), *shapes, inputs=inputs)


add_layers("ELU GELU GLU Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU ReLU", (), (2, 2))
add_layers("ReLU6 SELU Sigmoid SiLU Softplus Tanh", (), (2, 2))
add_layers("Softmax LogSoftmax", (1,), (2, 2))
add_layers("Dropout Dropout1d Flatten", (), (2, 3, 1))
add_layers("Dropout2d", (0.25,), (2, 3, 1, 1))
add_layers("AdaptiveAvgPool1d AdaptiveMaxPool1d AvgPool1d MaxPool1d BatchNorm1d", (2,), (1, 2, 4))
add_layers("AdaptiveAvgPool2d AdaptiveMaxPool2d AvgPool2d MaxPool2d BatchNorm2d InstanceNorm2d", (2,), (1, 2, 2, 3))
add_layers("BatchNorm3d", (2,), (1, 2, 1, 2, 2))
add_layers("LayerNorm RMSNorm", (3,), (2, 3))
add_layers("GroupNorm", (2, 4), (1, 4, 2))
for rank in 1, 2, 3:
    add_layers(f"Conv{rank}d ConvTranspose{rank}d", (1, 2, 2, 2), (1, 1, *[2] * rank))
add_layers("PixelShuffle", (2,), (1, 4, 1, 1))
add_layers("ReflectionPad2d ZeroPad2d", ((1, 0, 0, 1),), (1, 1, 2, 2))
add_layers("Upsample", (None, 2, "bilinear"), (1, 1, 1, 2))
add_layers("Unflatten", (0, (2, 2)), (4,))
add_layers("Linear RNNCell GRUCell LSTMCell", (3, 2), (2, 3))
add_layers("RNN GRU", (2, 1, 2), (3, 1, 2))
add_layers("LSTM", (1, 2), (3, 1, 1), bidirectional=True, proj_size=1)
add_layers("RNNBase", ("RNN_RELU", 2, 2), (3, 1, 2))
add_layers("Embedding", (4, 2, 0), inputs=lambda: [mt.tensor([3, 0, 1])])
add_layers("MultiheadAttention", (2, 2), (2, 2), (3, 2), (3, 2), add_bias_kv=True)
add_layers("TransformerEncoderLayer", (3, 1, 2, 0.0, F.gelu), (2, 3))
add_layers("TransformerDecoderLayer", (3, 1, 2, 0.0), (2, 3), (1, 3))
add_layers("Transformer", (3, 1, 1, 1, 2, 0.0), (2, 3), (1, 3), norm_first=True)
add_layers("HuberLoss KLDivLoss L1Loss MSELoss SmoothL1Loss", (), inputs=lambda: [wave(3), wave(4)[1:].abs()])
add_layers("BCELoss BCEWithLogitsLoss", (wave(3).abs(),), inputs=lambda: [wave(3).abs(), wave(4)[1:].abs()])
add_layers("CrossEntropyLoss NLLLoss", (wave(3).abs(),), inputs=lambda: [wave(2, 3), mt.tensor([2, 0])])
add_module("nn.TransformerEncoder", lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(3, 1, 2, 0.0), 1), (2, 3))
add_module(
    "nn.TransformerDecoder", lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(3, 1, 2, 0.0), 1), (2, 3), (1, 3)
)
add_module("nn.Sequential", lambda: nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 1, bias=False)), (2, 3))
add_module("nn.parallel.DistributedDataParallel", lambda: nn.parallel.DistributedDataParallel(nn.Linear(3, 1)), (2, 3))

add_layers("CELU Hardshrink RReLU Softshrink Softsign Tanhshrink", (), (2, 2))
add_layers("Softmax2d", (), (2, 1, 2))
add_layers("Softmin", (1,), (2, 2))
add_layers("Threshold", (0.1, 2.0), (2, 2))
add_layers("AlphaDropout Dropout3d FeatureAlphaDropout", (0.25,), (2, 3, 1, 1, 1))
add_layers("AdaptiveAvgPool3d AdaptiveMaxPool3d AvgPool3d MaxPool3d SyncBatchNorm", (2,), (1, 2, 2, 2, 3))
add_layers("ChannelShuffle LocalResponseNorm", (2,), (1, 4, 2))
for rank in 1, 3:
    add_layers(f"InstanceNorm{rank}d", (2,), (1, 2, *[2] * rank), affine=True, track_running_stats=True)
    add_layers(f"ReflectionPad{rank}d ZeroPad{rank}d", ((1, 0) * rank,), (1, *[2] * rank))
for rank in 1, 2, 3:
    add_layers(f"CircularPad{rank}d ReplicationPad{rank}d", ((1, 0) * rank,), (1, *[2] * rank))
    add_layers(f"ConstantPad{rank}d", ((1, 0) * rank, 0.5), (1, *[2] * rank))
    add_layers(f"LPPool{rank}d", (2, 2), (1, *[2] * rank))
    add_layers(f"MaxUnpool{rank}d", (2,), inputs=lambda ones=[1] * (rank + 1): [wave(*ones), mt.ones(ones).long()])
for rank in 2, 3:
    add_layers(f"FractionalMaxPool{rank}d", (1, 3), (1, *[5] * rank))
add_layers("PixelUnshuffle Unfold UpsamplingBilinear2d UpsamplingNearest2d", (2,), (1, 1, 2, 4))
add_layers("Fold", ((2, 3), 2), (4, 2))
add_layers("Bilinear", (2, 3, 2), (2, 2), (2, 3))
add_layers("EmbeddingBag", (4, 2), inputs=lambda: [mt.tensor([[3, 0, 1]])], padding_idx=0)
add_layers("AdaptiveLogSoftmaxWithLoss", (4, 3, [1]), inputs=lambda: [wave(2, 4), mt.tensor([2, 0])])
add_layers("CosineSimilarity PairwiseDistance", (), inputs=lambda: [wave(2, 3), wave(3, 2).T])
add_layers("HingeEmbeddingLoss SoftMarginLoss", (), inputs=lambda: [wave(3), wave(4)[1:].sign()])
add_layers("MultiLabelSoftMarginLoss PoissonNLLLoss", (), inputs=lambda: [wave(3), wave(4)[1:].abs()])
add_layers("CosineEmbeddingLoss", (0.1,), inputs=lambda: [wave(2, 3), wave(3, 2).T, wave(2).sign()])
add_layers("MarginRankingLoss", (0.1,), inputs=lambda: [wave(3), wave(4)[1:], wave(3).sign()])
add_layers("GaussianNLLLoss", (), inputs=lambda: [wave(3), wave(4)[1:], wave(3).exp()], full=True)
add_layers("TripletMarginLoss TripletMarginWithDistanceLoss", (), inputs=lambda: wave(3, 2, 2), swap=True)
add_layers("MultiMarginLoss", (2, 0.5, wave(3).abs()), inputs=lambda: [wave(2, 3), mt.tensor([2, 0])])
add_layers("MultiLabelMarginLoss", (), inputs=lambda: [wave(3), mt.tensor([2, -1, 0])])
add_layers("CTCLoss", (), inputs=lambda: [wave(3, 1, 3).log_softmax(2), mt.tensor([[1, 2]]), [3], [2]])


def on_a_copy(use, value):
    return use(copy.deepcopy(value))


def add_lazy_layer(name, arguments, *shape):
    """Its first call makes it an ordinary layer, so it is also kept as it was before that."""
    add_layers(name, arguments, shape)
    make, use, _ = CASES[f"nn.{name}"]
    CASES[f"nn.{name} uncalled"] = Case(make, partial(on_a_copy, use))


add_lazy_layer("LazyLinear", (2,), 2, 3)
for rank in 1, 2, 3:
    for name, arguments in {"BatchNorm": (), "InstanceNorm": (), "Conv": (2, 2), "ConvTranspose": (1, 2)}.items():
        add_lazy_layer(f"Lazy{name}{rank}d", arguments, 1, 2, *[2] * rank)


class Tagged(nn.Parameter):
    pass


class Cube(mt.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def doubled(module, args, result):
    return 2 * result


class Network(nn.Module):
    """It has ties, buffers of both kinds, a hook and its handle, and functions as attributes."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.scale = nn.Linear(3, 3), nn.Linear(3, 3), Tagged(mt.randn(3))
        self.second.weight, self.scale.tag = self.first.weight, 0.5
        self.register_buffer("shift", mt.randn(3))
        self.register_buffer("mask", mt.tensor([1, 0, 1]), persistent=False)
        self.functions = [F.relu, mt.tanh, partial(F.softmax, dim=-1), Cube.apply]
        self.handle = self.first.register_forward_hook(doubled)

    def forward(self, x):
        x = self.second(self.first(x)) * self.scale * self.scale.tag + self.shift * self.mask
        return sum(function(x) for function in self.functions)


class Cell(nn.RNNCellBase):
    def forward(self, x):
        return F.linear(x, self.weight_ih, self.bias_ih)


def pruned(layout):
    weight = (mt.randn(2, 4) * mt.tensor([1, 1, 0, 0])).to_sparse(layout=layout, blocksize=blocks_of(layout))
    return nn.SparseLinear(weight, mt.randn(2))


def blocks_of(layout):
    return (1, 2) if layout in (mt.sparse_bsr, mt.sparse_bsc) else None


def quantized(dtype, **options):
    return quant.quantize_model(nn.Linear(16, 2), dtype, 8, **options)


def imported():
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(4, 2), nn.Softmax(1))
    mt.onnx.export(model, (wave(1, 1, 3),), file := BytesIO())
    return mt.onnx.load(BytesIO(file.getvalue()))


LAYOUTS = [mt.sparse_coo, mt.sparse_csr, mt.sparse_csc, mt.sparse_bsr, mt.sparse_bsc]
LOW_BITS = ["int8", "uint8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e3m0"]
add_module("nn.Module", Network, (2, 3))
add_module("nn.RNNCellBase", partial(Cell, 3, 1, True, 2), (2, 3))
add_module("quant.QuantizedLinear of integers", partial(quantized, "int8", quantize_inputs=True), (2, 16))
for name in LOW_BITS:
    add_module(f"quant.QuantizedLinear {name}", partial(quantized, name), (2, 16))
for layout in LAYOUTS:
    add_module(f"nn.SparseLinear {layout.name}", partial(pruned, layout), (2, 4))
CASES |= {
    "nn.ModuleList": Case(lambda: nn.ModuleList([nn.Linear(2, 1)]), lambda x: x[0](wave(2)), "state"),
    "nn.ModuleDict": Case(lambda: nn.ModuleDict({"a": nn.Linear(2, 1)}), lambda x: x["a"](wave(2)), "state"),
    "onnx.load": Case(imported, lambda x: x(wave(1, 1, 3))),
    "nn.ParameterList": Case(lambda: nn.ParameterList([mt.randn(2)]), list, "state"),
    "nn.ParameterDict": Case(lambda: nn.ParameterDict({"a": mt.randn(2)}), dict, "state"),
}

# Modules that have been reparametrised, pruned, hooked or compiled


class Halves(prune.BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t, default_mask):
        return default_mask * (t > t.median())


def halved(module, gradients, *_):
    return tuple(None if grad is None else grad / 2 for grad in gradients)


def with_hooks(layer):
    layer.register_full_backward_pre_hook(halved)
    layer.register_full_backward_hook(halved)
    layer.register_forward_hook(doubled, always_call=True)


def pruned_twice(layer):
    prune.l1_unstructured(layer, "weight", 2)
    prune.ln_structured(layer, "weight", 1, 2, 0)


def changed_by(change):
    change(layer := nn.Linear(3, 3))
    return layer


def cubed(x):
    return x**3 + 1


def thrice(function):
    """The later calls run what the first ones recorded."""
    return [function(wave(2)) for _ in range(3)]


for name, change in {
    "nn.utils.weight_norm": nn.utils.weight_norm,
    "nn.utils.spectral_norm": nn.utils.spectral_norm,
    "nn.utils.parametrizations.weight_norm": parametrizations.weight_norm,
    "nn.utils.parametrizations.spectral_norm": parametrizations.spectral_norm,
    "nn.utils.parametrizations.orthogonal": parametrizations.orthogonal,
    "nn.utils.parametrize.ParametrizationList": lambda x: parametrize.register_parametrization(x, "bias", nn.Tanh()),
    "nn.utils.prune.BasePruningMethod": lambda x: Halves.apply(x, "weight"),
    "nn.utils.prune.CustomFromMask": lambda x: prune.custom_from_mask(x, "weight", mt.eye(3)),
    "nn.utils.prune.Identity": lambda x: prune.identity(x, "weight"),
    "nn.utils.prune.L1Unstructured": lambda x: prune.l1_unstructured(x, "weight", 0.5),
    "nn.utils.prune.LnStructured": lambda x: prune.ln_structured(x, "weight", 1, 2, 0),
    "nn.utils.prune.PruningContainer": pruned_twice,
    "nn.utils.prune.RandomStructured": lambda x: prune.random_structured(x, "weight", 1, 0),
    "nn.utils.prune.RandomUnstructured": lambda x: prune.random_unstructured(x, "weight", 4),
    "nn.Module with hooks": with_hooks,
    "nn.Module.compile": mt.compile,
}.items():
    add_module(name, partial(changed_by, change), inputs=lambda: [wave(2, 3).requires_grad_()])
CASES["compile"] = Case(partial(mt.compile, cubed), thrice)
CASES["capture"] = Case(partial(mt.capture, cubed), thrice)

# Optimisers, schedulers and the scaler


class SignDescent(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @mt.no_grad()
    def step(self, closure):
        with mt.enable_grad():
            closure()
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["count"] = count = self.state[p].get("count", 0) + 1
                p.sub_(p.grad.sign(), alpha=group["lr"] / count)


class Harmonic(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [harmonic(self.last_epoch) * lr for lr in self.base_lrs]


def harmonic(epoch):
    return 1 / (1 + epoch)


def start_run(optimizer, scheduler=None):
    model = nn.Linear(2, 1).double()
    optimizer = optimizer(model.parameters())
    return (model, optimizer) if scheduler is None else (model, optimizer, scheduler(optimizer))


def train(run):
    model, optimizer, *schedulers = run

    def closure():
        optimizer.zero_grad()
        (loss := (model(wave(5, 2).double()) - wave(5, 1).exp()).pow(4).mean()).backward()
        return loss

    rates = []
    for _ in range(4):
        optimizer.step(closure)
        for scheduler in schedulers:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
            rates += scheduler.get_last_lr()
    return rates, list(model.parameters())


def train_scaled(run):
    model, optimizer, scaler = run
    for _ in range(4):
        optimizer.zero_grad()
        scaler.scale(model(wave(2).double()).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), list(model.parameters())


def in_sequence(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [5])


def chained(optimizer):
    return lr_scheduler.ChainedScheduler([lr_scheduler.ConstantLR(optimizer), lr_scheduler.StepLR(optimizer, 3)])


def start_sparse_run():
    table = nn.Embedding(3, 2, sparse=True).double()
    return table, optim.SparseAdam(list(table.parameters()), 0.1)


def train_sparse(run):
    table, optimizer = run
    for row in 0, 2, 0:
        optimizer.zero_grad()
        table(mt.tensor([row])).square().sum().backward()
        optimizer.step()
    return table.weight


def averaged(**options):
    return (model := nn.Linear(2, 1).double()), swa_utils.AveragedModel(model, **options)


@mt.no_grad()
def average_in(models):
    model, average = models
    for _ in range(2):
        model.weight.add_(1)
        average.update_parameters(model)
    return average(wave(2).double())


SGD = partial(optim.SGD, lr=0.01, momentum=0.9)
for name, optimizer in {
    "Optimizer": SignDescent,
    "SGD": partial(SGD, nesterov=True),
    "Adam": partial(optim.Adam, lr=0.1, amsgrad=True, weight_decay=0.1),
    "AdamW": partial(optim.AdamW, lr=0.1),
    "Adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1),
    "Adadelta": optim.Adadelta,
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "LBFGS": partial(optim.LBFGS, lr=0.1, max_iter=1, history_size=3),
    "Adafactor": optim.Adafactor,
    "Adamax": partial(optim.Adamax, lr=0.1),
    "ASGD": partial(optim.ASGD, t0=2),
    "Muon": lambda parameters: optim.Muon([next(parameters)]),
    "NAdam": partial(optim.NAdam, lr=0.1),
    "RAdam": partial(optim.RAdam, lr=0.1),
    "Rprop": optim.Rprop,
}.items():
    CASES[f"optim.{name}"] = Case(partial(start_run, optimizer), train, "state")
for name, scheduler in {
    "LRScheduler": Harmonic,
    "ConstantLR": lr_scheduler.ConstantLR,
    "CosineAnnealingLR": partial(lr_scheduler.CosineAnnealingLR, T_max=6),
    "CosineAnnealingWarmRestarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    "ExponentialLR": partial(lr_scheduler.ExponentialLR, gamma=0.9),
    "LambdaLR": partial(lr_scheduler.LambdaLR, lr_lambda=harmonic),
    "LinearLR": partial(lr_scheduler.LinearLR, total_iters=6),
    "MultiStepLR": partial(lr_scheduler.MultiStepLR, milestones=[2, 6]),
    "OneCycleLR": partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=10),
    "ReduceLROnPlateau": partial(lr_scheduler.ReduceLROnPlateau, patience=1),
    "SequentialLR": in_sequence,
    "StepLR": partial(lr_scheduler.StepLR, step_size=3),
    "ChainedScheduler": chained,
    "CyclicLR": partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.02, step_size_up=3, mode="triangular2"),
    "MultiplicativeLR": partial(lr_scheduler.MultiplicativeLR, lr_lambda=harmonic),
    "PolynomialLR": partial(lr_scheduler.PolynomialLR, total_iters=9, power=2),
}.items():
    CASES[f"optim.lr_scheduler.{name}"] = Case(partial(start_run, SGD, scheduler), train, "state")
CASES["GradScaler"] = Case(
    partial(start_run, SGD, lambda _: mt.GradScaler("cpu", 4.0, growth_interval=3)), train_scaled, "state"
)
CASES |= {
    "optim.SparseAdam": Case(start_sparse_run, train_sparse, "state"),
    "optim.swa_utils.SWALR": Case(partial(start_run, SGD, partial(swa_utils.SWALR, swa_lr=0.02)), train, "state"),
    "optim.swa_utils.AveragedModel": Case(averaged, average_in, "state"),
    "optim.swa_utils.get_ema_avg_fn": Case(lambda: averaged(avg_fn=swa_utils.get_ema_avg_fn(0.9)), average_in),
    "optim.swa_utils.get_ema_multi_avg_fn": Case(
        lambda: averaged(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)), average_in
    ),
}

# Tensors and other values

DTYPES = "bool uint8 int8 int16 int32 int64 float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64 cfloat cdouble"


def of_layout(layout):
    return wave(2, 4).relu().to_sparse(layout=layout, blocksize=blocks_of(layout))


def under(context):
    with context:
        return wave(1, 2).requires_grad_() @ mt.ones(2, 1)


def seeded():
    return mt.Generator().manual_seed(5)


def with_pytorchs_numbers():
    mt.random.use_pytorch_numbers()
    generator = seeded()
    mt.random.use_pytorch_numbers(False)
    return generator


def draws(generator):
    return mt.rand(2, generator=generator), mt.randn(3, generator=generator), generator.initial_seed()


def materialized(tensor):
    (twin := copy.deepcopy(tensor)).materialize([2])
    return type(twin).__name__, twin.shape, twin.requires_grad


for name in (*DTYPES.split(), "uint16", "uint32", "uint64"):
    CASES[f"Tensor {name}"] = Case(partial(mt.tensor([0, 1.5, 3]).to, getattr(mt, name)), saved_as="value")
for layout in LAYOUTS:
    CASES[f"Tensor {layout.name}"] = Case(partial(of_layout, layout), lambda x: (x, x @ wave(4, 1)), "value")
CASES |= {
    "Tensor views": Case(lambda: [x := wave(2, 3), x.t(), x[0, 1], x[:0], wave(1).requires_grad_()], saved_as="value"),
    "nn.Parameter": Case(lambda: [nn.Parameter(wave(2)), nn.Parameter(wave(2), False)], saved_as="value"),
    "Size": Case(lambda: mt.Size([2, 3]), lambda x: (x, x.numel()), "value"),
    "device": Case(lambda: [mt.device("cpu"), mt.device("cuda:1")], lambda x: (x, x[1].index), "value"),
    "dtype": Case(lambda: [getattr(mt, x) for x in DTYPES.split()], lambda x: [mt.ones(1).to(y) for y in x], "value"),
    "get_rng_state": Case(
        lambda: seeded().get_state(), lambda x: (mt.set_rng_state(x), mt.rand(2), mt.randn(2))[1:], "value"
    ),
    "layout": Case(lambda: [mt.strided, *LAYOUTS]),
    "memory_format": Case(lambda: [mt.contiguous_format, mt.preserve_format]),
    "finfo": Case(lambda: mt.finfo(mt.float16), lambda x: (x.eps, x.max, x.bits)),
    "iinfo": Case(lambda: mt.iinfo(mt.int8), lambda x: (x.min, x.max, x.bits)),
    "Generator": Case(seeded, lambda x: (mt.rand(2, generator=x), x.initial_seed())),
    "autocast": Case(lambda: mt.autocast("cpu", mt.bfloat16), under),
    "no_grad": Case(mt.no_grad, under),
    "enable_grad": Case(mt.enable_grad, under),
    "inference_mode": Case(mt.inference_mode, under),
    "distributed.ReduceOp": Case(lambda: list(mt.distributed.ReduceOp)),
    "profiler.ProfilerActivity": Case(lambda: list(mt.profiler.ProfilerActivity)),
    "max": Case(lambda: wave(2, 2).max(0), lambda x: (x.values, x.indices)),
    "triangular_solve": Case(
        lambda: mt.triangular_solve(wave(2, 1), wave(2, 2).triu().to_sparse_csr()), lambda x: x.solution
    ),
    "nn.Module.load_state_dict": Case(lambda: nn.Linear(1, 1).load_state_dict({}, False), lambda x: x.missing_keys),
    "nn.utils.rnn.PackedSequence": Case(
        lambda: rnn.pack_padded_sequence(wave(2, 2, 1), [1, 2], enforce_sorted=False), rnn.pad_packed_sequence
    ),
}
CASES |= {
    "Tensor channels last": Case(lambda: wave(1, 2, 2, 1).to(memory_format=mt.channels_last), saved_as="value"),
    "Tensor shared": Case(lambda: wave(2).share_memory_(), saved_as="value"),
    "nn.Buffer": Case(lambda: nn.Buffer(wave(2), persistent=False), lambda x: (x, x.persistent)),
    "nn.UninitializedBuffer": Case(nn.UninitializedBuffer, materialized),
    "nn.UninitializedParameter": Case(nn.UninitializedParameter, materialized),
    "TypedStorage": Case(lambda: wave(2).storage(), lambda x: (x.dtype, x.tolist())),
    "UntypedStorage": Case(lambda: mt.UntypedStorage([1, 2]), list),
    "device meta": Case(lambda: mt.device("meta"), saved_as="value"),
    "dtype unsigned": Case(lambda: [mt.uint16, mt.uint32, mt.uint64], saved_as="value"),
    "memory_format channels last": Case(lambda: [mt.channels_last, mt.channels_last_3d]),
    "Generator of PyTorch's numbers": Case(with_pytorchs_numbers, draws),
    "get_rng_state of PyTorch's numbers": Case(
        lambda: with_pytorchs_numbers().get_state(), lambda x: draws(mt.Generator().set_state(x)), "value"
    ),
    "nn.AdaptiveLogSoftmaxWithLoss.forward": Case(
        lambda: nn.AdaptiveLogSoftmaxWithLoss(4, 3, [1]).requires_grad_(False)(wave(1, 4), mt.tensor([2])),
        lambda x: x.loss,
    ),
    "autograd.forward_ad.UnpackedDualTensor": Case(lambda: mt.autograd.forward_ad.unpack_dual(wave(2))),
    "linalg.solve_ex": Case(lambda: linalg.solve_ex(wave(2, 2), wave(2)), lambda x: x._asdict()),
    "linalg.lstsq": Case(lambda: linalg.lstsq(wave(3, 2), wave(3)), lambda x: x._asdict()),
}
for name in (  # each gives a named tuple of its own kind
    *(f"linalg.{x}" for x in ("cholesky_ex", "eigh", "inv_ex", "ldl_factor", "ldl_factor_ex", "lu", "lu_factor")),
    *(f"linalg.{x}" for x in ("lu_factor_ex", "qr", "slogdet", "svd")),
    *("aminmax", "frexp", "geqrf", "histogram", "svd"),
):
    CASES[name] = Case(lambda name=name: attrgetter(name)(mt)(mt.eye(2) + 0.5), lambda x: x._asdict())

# Distributions, their transforms and their constraints


class Flat(distributions.Distribution):
    arg_constraints, support = {}, constraints.real

    def sample(self):
        return wave(2)

    def log_prob(self, value):
        return mt.zeros_like(value)


class Twice(distributions.Transform):
    domain = codomain = constraints.real

    def _call(self, x):
        return 2 * x

    def _inverse(self, y):
        return y / 2


class Whole(constraints.Constraint):
    def check(self, value):
        return value % 1 == 0


def with_a_sample(family, *arguments):
    return (made := family(*arguments)), made.sample()


def density(kept):
    distribution, sample = kept
    return distribution.log_prob(sample), distribution.batch_shape, distribution.event_shape


def there_and_back(transform):
    return (y := transform(wave(3, 3).double().sigmoid())), transform.inv(y)


LOC, SCALE, SHARES = wave(2).double(), wave(2).double().exp(), wave(2).double().softmax(0)
COVARIANCE, NORMAL = mt.eye(2).double() + 0.5, distributions.Normal(LOC, SCALE)
EXP, AFFINE = distributions.ExpTransform(), distributions.AffineTransform(1.0, 2.0)
for names, arguments in {
    "Cauchy Gumbel Laplace LogisticNormal LogNormal Normal Uniform VonMises": (LOC, SCALE),
    "Chi2 Dirichlet Exponential HalfCauchy HalfNormal Poisson": (SCALE,),
    "Beta FisherSnedecor Gamma InverseGamma Kumaraswamy Pareto Weibull": (SCALE, SCALE + 1),
    "Bernoulli Categorical ContinuousBernoulli Geometric OneHotCategorical": (SHARES,),
    "OneHotCategoricalStraightThrough": (None, LOC),
    "Binomial Multinomial NegativeBinomial": (3, SHARES),
    "RelaxedBernoulli RelaxedOneHotCategorical": (SCALE[0], SHARES),
    "GeneralizedPareto StudentT": (SCALE, SCALE, SHARES),
    "MultivariateNormal": (LOC, COVARIANCE),
    "LowRankMultivariateNormal": (LOC, LOC[:, None], SCALE),
    "Wishart": (SCALE[0] + 2, COVARIANCE),
    "LKJCholesky": (3, SCALE),
    "Independent": (NORMAL, 1),
    "MixtureSameFamily": (distributions.Categorical(SHARES), NORMAL),
    "TransformedDistribution": (NORMAL, [EXP, AFFINE.inv]),
}.items():
    for name in names.split():
        CASES[f"distributions.{name}"] = Case(partial(with_a_sample, getattr(distributions, name), *arguments), density)
for names, arguments in {
    "Abs CorrCholesky Exp LowerCholesky PositiveDefinite Sigmoid Softmax Softplus StickBreaking Tanh": (),
    "Affine": (1.0, SCALE[0]),
    "Cat": ([EXP, AFFINE], 0, [1, 2]),
    "Compose": ([EXP, AFFINE], 1),
    "CumulativeDistribution": (distributions.Normal(LOC[0], SCALE[0]),),
    "Independent": (EXP, 1),
    "Power": (SCALE[0],),
    "Reshape": (mt.Size([3, 3]), mt.Size([9])),
    "Stack": ([EXP, AFFINE, EXP],),
}.items():
    for name in map("{}Transform".format, names.split()):
        CASES[f"distributions.{name}"] = Case(partial(getattr(distributions, name), *arguments), there_and_back)
for names, arguments in {
    "greater_than greater_than_eq less_than multinomial": (1,),
    "half_open_interval integer_interval interval": (0, 1),
    "cat stack": ([constraints.positive, constraints.boolean],),
    "independent": (constraints.positive, 1),
    "MixtureSameFamilyConstraint": (constraints.positive,),
}.items():
    for name in names.split():
        make = partial(getattr(constraints, name), *arguments)
        CASES[f"distributions.constraints.{name}"] = Case(make, lambda x: x.check(COVARIANCE - 0.5))
CONSTRAINTS = """boolean corr_cholesky lower_cholesky lower_triangular nonnegative nonnegative_integer one_hot positive
    positive_definite positive_integer positive_semidefinite real real_vector simplex square symmetric unit_interval"""
CASES |= {
    "distributions.Distribution": Case(partial(with_a_sample, Flat), density),
    "distributions.Transform": Case(Twice, there_and_back),
    "distributions.constraints.Constraint": Case(
        lambda: [Whole(), *(getattr(constraints, name) for name in CONSTRAINTS.split())],
        lambda kept: [x.check(COVARIANCE) for x in kept],
    ),
}

# Data


class Squares(data.Dataset):
    def __getitem__(self, index):
        return range(3)[index] ** 2


class Countdown(data.IterableDataset):
    def __iter__(self):
        return iter([2, 1, 0])


class Backwards(data.Sampler):
    def __iter__(self):
        return iter([2, 1, 0])


def rows():
    return data.TensorDataset(wave(3, 2), mt.arange(3))


for name, make in {
    "Dataset": Squares,
    "IterableDataset": Countdown,
    "Sampler": Backwards,
    "TensorDataset": rows,
    "Subset": lambda: data.Subset(rows(), [2, 0]),
    "ConcatDataset": lambda: rows() + rows(),
    "ChainDataset": lambda: Countdown() + Countdown(),
    "StackDataset": lambda: data.StackDataset(a=rows(), b=rows()),
    "SequentialSampler": lambda: data.SequentialSampler(range(3)),
    "RandomSampler": lambda: data.RandomSampler(range(5), generator=seeded()),
    "SubsetRandomSampler": lambda: data.SubsetRandomSampler([7, 3, 9], seeded()),
    "WeightedRandomSampler": lambda: data.WeightedRandomSampler([1, 0, 3], 6, generator=seeded()),
    "BatchSampler": lambda: data.BatchSampler(data.SequentialSampler(range(3)), 2, False),
    "DistributedSampler": lambda: data.DistributedSampler(range(7), 2, 1),
    "DataLoader": lambda: data.DataLoader(rows(), 2, True, generator=seeded()),
}.items():
    CASES[f"utils.data.{name}"] = Case(make, list)

# Plans, packed weights and virtual operands


def plan(weights):
    steps = ["relu", fused.Binary("add", wave(2)), fused.PRelu(wave(2))]
    return fused.Plan(fused.Spec((..., 16)), weights, wave(2), post_ops=steps)


def finished_by(step):
    return fused.matmul(wave(2, 3), wave(3, 2), post_ops=[step], out=wave(2, 2))


def packed(dtype):
    return quant.quantize(wave(2, 16), dtype, 8).mT


def contracted(operand):
    return operand.to_dense(), mt.contract("ij,j->i", operand, wave(operand.shape[1]))


for name in LOW_BITS:
    CASES[f"fused.QuantizedTensor {name}"] = Case(partial(packed, name), lambda x: fused.matmul(wave(1, 16), x))
CASES |= {
    "fused.Plan": Case(lambda: plan(wave(16, 2)), lambda x: x(wave(2, 16))),
    "fused.Plan quantised": Case(lambda: plan(packed("uint4")), lambda x: x(wave(2, 16))),
    "fused.pack": Case(lambda: fused.pack(mt.tensor([[1, 7, 15]]), "uint4"), lambda x: x.dequantize()),
    "fused.Spec": Case(lambda: fused.Spec((None, 3)), lambda x: fused.Plan(x, wave(3, 2))(wave(1, 3))),
    "fused.Eltwise": Case(lambda: fused.Eltwise("clip", -0.5, 0.5), finished_by),
    "fused.Binary": Case(lambda: fused.Binary("mul", wave(2)), finished_by),
    "fused.PRelu": Case(lambda: fused.PRelu(wave(2)), finished_by),
    "fused.Sum": Case(lambda: fused.Sum(0.5), finished_by),
    "contraction.Scaled": Case(lambda: contraction.Scaled(wave(2, 4), wave(2, 2)), contracted),
    "contraction.Windowed": Case(lambda: contraction.Windowed.sliding(wave(4), (2,), padding=1), contracted),
    "contraction.Routed": Case(lambda: contraction.Routed(wave(3, 2), mt.tensor([2, 0])), contracted),
    "contraction.Procedural": Case(lambda: contraction.Procedural(mt.add, (2, 3), dtype=mt.float32), contracted),
    "contraction.explain": Case(lambda: contraction.explain("ij,jk->ik", wave(2, 3), wave(3, 2)), len),
}
