"""The outside check: PyTorch's own OpInfo samples in float64, from the installed package, for values and gradients."""

import warnings
from operator import attrgetter

import numpy as np
import pytest

import microtorch

OPS = """
add sub mul div pow neg abs exp log log1p expm1 sqrt rsqrt sin cos tanh sigmoid erf clamp where maximum minimum
sum mean var std max min amax amin argmax any all norm logsumexp cumsum prod topk sort softmax log_softmax
reshape view permute transpose squeeze unsqueeze flatten expand repeat cat stack split chunk unbind narrow flip roll
tril triu diag gather scatter_add index_select index_add masked_fill __getitem__ view_as allclose new_zeros

acos acosh addcdiv addcmul angle argmin argsort argwhere asin asinh atan atan2 atanh atleast_1d atleast_2d bincount
broadcast_tensors broadcast_to bucketize cartesian_prod cdist ceil clamp_max clamp_min clone column_stack complex cosh
count_nonzero cumprod diag_embed diagonal diff dist eq erfc erfinv exp2 expand_as fliplr flipud floor floor_divide fmod
frac ge gt hstack index_copy index_fill isclose isin isinf isnan kthvalue le lerp log10 log2 logaddexp logical_and
logical_not logical_or logical_xor logit lt masked_scatter masked_select median meshgrid movedim nan_to_num nanmean
nansum ne nonzero polar quantile ravel reciprocal remainder repeat_interleave round scatter searchsorted select sign
sinh square std_mean sum_to_size t take take_along_dim tan tensor_split tile trace trunc unflatten unfold unique
unique_consecutive var_mean view_as_complex vstack xlogy linalg.vector_norm

matmul mm bmm mv dot outer addmm addmv addbmm baddbmm einsum tensordot index_put
"""
FUNCTIONS = """
one_hot pad linear relu gelu silu elu leaky_relu softplus logsigmoid
batch_norm layer_norm group_norm rms_norm normalize
cross_entropy nll_loss mse_loss l1_loss huber_loss smooth_l1_loss binary_cross_entropy binary_cross_entropy_with_logits
kl_div embedding scaled_dot_product_attention conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d
adaptive_max_pool2d hardtanh relu6 hardswish mish selu prelu glu cosine_similarity pixel_shuffle
"""
NAMES = [*OPS.split(), *(f"nn.functional.{name}" for name in FUNCTIONS.split())]


@pytest.fixture(scope="module")
def infos(torch):
    """Each name's OpInfos, one for each of its variants."""
    pytest.importorskip("expecttest", reason="PyTorch's OpInfo samples need expecttest")
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return {name: [info for info in op_db if info.name == name] for name in NAMES}


def translate(torch, value, leaves):
    """A sample's argument for microtorch. `leaves` gathers the pairs of tensors that take gradients."""
    if isinstance(value, torch.Tensor):
        if id(value) not in leaves:
            twin = microtorch.from_numpy(value.detach().numpy().copy(order="K"))
            leaves[id(value)] = value, twin.requires_grad_(value.requires_grad)
        return leaves[id(value)][1]
    if isinstance(value, torch.dtype | torch.memory_format):
        return getattr(microtorch, str(value).removeprefix("torch."))
    if isinstance(value, dict):
        return {key: translate(torch, item, leaves) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(translate(torch, item, leaves) for item in value)
    return value


def ours(name):
    function = attrgetter(name)(microtorch if "." in name or hasattr(microtorch, name) else microtorch.Tensor)
    if name in ("where", "einsum", "nn.functional.embedding"):  # these OpInfos swap the first two arguments
        return lambda first, second, *rest, **options: function(second, first, *rest, **options)
    return function


def assert_same(got, wanted):
    got, wanted = (x.numpy(force=True) if hasattr(x, "numpy") else np.asarray(x) for x in (got, wanted))
    tolerance = 1e-5 if wanted.dtype == np.float32 else 1e-9
    np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


def compare(torch, info, sample):
    if "dropout_p" in sample.kwargs:  # random streams are our own
        sample.kwargs["dropout_p"] = 0.0
    leaves = {}
    args, kwargs = translate(torch, [(sample.input, *sample.args), sample.kwargs], leaves)
    results = ours(info.name)(*args, **kwargs), info.op(sample.input, *sample.args, **sample.kwargs)
    pairs = list(zip(*(x if isinstance(x, tuple | list) else [x] for x in results), strict=True))
    for got, wanted in pairs:
        assert_same(got, wanted)
    outputs = [pair for pair in pairs if getattr(pair[1], "requires_grad", False)]
    inputs = [pair for pair in leaves.values() if pair[0].requires_grad]
    if outputs:
        seeds = [torch.randn_like(wanted) for _, wanted in outputs]
        expected = torch.autograd.grad([y for _, y in outputs], [x for x, _ in inputs], seeds, materialize_grads=True)
        seeds = translate(torch, seeds, {})
        found = microtorch.autograd.grad([y for y, _ in outputs], [x for _, x in inputs], seeds, materialize_grads=True)
        for got, wanted in zip(found, expected, strict=True):
            assert_same(got, wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_pytorchs_own_samples_agree(name, infos, torch, record_property):
    count, failures = 0, []
    dtype = torch.int64 if name in ("bincount", "nn.functional.one_hot") else torch.float64
    for info in (info for info in infos[name] if dtype in info.supported_dtypes("cpu")):
        for sample in info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd and dtype != torch.int64):
            count += 1
            try:
                compare(torch, info, sample)
            except Exception as error:
                failures.append(f"{sample.summary()}: {error!r}".replace("\n", " "))
    record_property("passed", f"{count - len(failures)}/{count}")
    assert count
    assert not failures, f"{len(failures)} of {count} fail:\n" + "\n".join(failures)
