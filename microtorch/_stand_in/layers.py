"""A pickled module's attributes, as PyTorch keeps them and as we do. Each library can then open the other's."""

import inspect
import re
from collections import OrderedDict
from typing import Any

from microtorch import nn
from microtorch.nn.modules.convolution import _ConvNd
from microtorch.nn.modules.hooks import ModuleHook
from microtorch.nn.modules.recurrent import WEIGHTS
from microtorch.nn.modules.registry import TABLES, Registry
from microtorch.nn.modules.shared import FunctionLayer

State = dict[str, Any]
FILES = {  # PyTorch's file for each layer, by a pattern in its name, or else by our own file
    "BatchNorm": "batchnorm", "InstanceNorm": "instancenorm", "Conv": "conv", "Linear": "linear", "Pad": "padding",
    "[Ff]latten": "flatten", "[Ff]old": "fold", "Pixel": "pixelshuffle", "Upsampl": "upsampling",
    "ChannelShuffle": "channelshuffle", "Similarity|PairwiseDistance": "distance", "containers": "container",
    "activations|attention": "activation", "losses": "loss", "recurrent": "rnn", "embedding": "sparse",
}  # fmt: skip
HOOKS = {  # PyTorch's table for each kind of hook
    "forward": "_forward_hooks", "always": "_forward_hooks", "backward": "_backward_hooks",
    "before backward": "_backward_pre_hooks", "before saving": "_state_dict_pre_hooks",
    "after saving": "_state_dict_hooks", "before loading": "_load_state_dict_pre_hooks",
    "after loading": "_load_state_dict_post_hooks",
}  # fmt: skip
MARKS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")


def file_of(layer: type) -> str:
    ours = layer.__module__.rpartition(".")[2]
    return next((file for pattern, file in FILES.items() if re.search(pattern, f"{layer.__name__} {ours}")), ours)


def _derived(module: Any) -> State:
    """What PyTorch's layer works out in its constructor, and ours when it is called."""
    if isinstance(module, _ConvNd):
        return {name: getattr(module, name) for name in ("transposed", "_reversed_padding_repeated_twice")}
    if isinstance(module, nn.RNNBase):
        ends = [end for layer in range(module.num_layers) for end in module._suffixes(layer)]
        groups = [[name + end for name in WEIGHTS if hasattr(module, name + end)] for end in ends]
        names = [name for group in groups for name in group]
        return {
            "_all_weights": groups,
            "_flat_weights_names": names,
            "_flat_weights": [getattr(module, n) for n in names],
        }
    if isinstance(module, nn.MultiheadAttention):
        return {"_qkv_same_embed_dim": module.kdim == module.vdim == module.embed_dim}
    if isinstance(module, nn.ParameterList | nn.ParameterDict):
        return {"_size": len(module)} if isinstance(module, nn.ParameterList) else {"_keys": dict.fromkeys(module)}
    if isinstance(module, nn.AdaptiveLogSoftmaxWithLoss):
        return {"n_clusters": len(module.tail), "head_size": module.head.out_features}
    constants: dict[Any, State] = {
        nn.ReLU6: {"min_val": 0.0, "max_val": 6.0},
        (nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d): {"value": 0.0},
        nn.SyncBatchNorm: {"process_group": None},
        nn.TransformerEncoder: {"enable_nested_tensor": False, "use_nested_tensor": False, "mask_check": True},
        nn.TransformerEncoderLayer: {"activation_relu_or_gelu": 0},  # which only forgoes a faster path
    }
    return next((found for kind, found in constants.items() if isinstance(module, kind)), {})


def as_pytorchs(module: nn.Module, ours: State) -> State:
    members = {name for table in TABLES for name in ours[table]}
    state = {**_derived(module), **{name: value for name, value in ours.items() if name not in members}}
    state |= {table: dict(ours[table]) for table in TABLES}
    state |= {table: OrderedDict() for table in (*HOOKS.values(), *MARKS, "_forward_pre_hooks")}
    for table in "_forward_pre_hooks", "_forward_hooks":
        for key, entry in ours[table].items():
            function, with_kwargs, when = ModuleHook(*entry)
            state[table if when == "forward" else HOOKS[when]][key] = function
            if with_kwargs:
                state[f"{table}_with_kwargs"][key] = True
            if when == "always":
                state["_forward_hooks_always_called"][key] = True
    for key, (when, function) in state.pop("_state_hooks", {}).items():
        state[HOOKS[when]][key] = function
    return state | {"_is_full_backward_hook": True if state["_backward_hooks"] else None}


def _as_ours(module: nn.Module, theirs: State) -> State:
    state = {"_non_persistent_buffers_set": set(), **theirs}
    before, after, always = (state.pop(name, {}) for name in MARKS)
    tables = {when: state.pop(table, {}) for when, table in HOOKS.items()}  # "always" finds its table gone
    state["_forward_pre_hooks"] = {key: (hook, key in before) for key, hook in state["_forward_pre_hooks"].items()}
    state["_forward_hooks"] = {
        key: (hook, key in after, "always" if key in always else when)
        for when in ("forward", "backward", "before backward")
        for key, hook in tables.pop(when).items()
    }
    state["_state_hooks"] = {key: (when, hook) for when, hooks in tables.items() for key, hook in hooks.items()}
    for name in "_is_full_backward_hook", "_flat_weights", "_flat_weight_refs":
        state.pop(name, None)
    if isinstance(module, FunctionLayer):
        layer = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("microtorch."))
        state.setdefault("_setting_names", tuple(name for name in inspect.signature(layer).parameters if name in state))
    elif isinstance(module, nn.RNNCell):
        state["mode"] = f"RNN_{state['nonlinearity'].upper()}"
    elif isinstance(module, nn.RMSNorm):
        state["_parameters"].setdefault("bias", None)
    return state | {name: member for table in TABLES for name, member in state[table].items()}


def _take_either_state(self: nn.Module, state: State) -> None:
    Registry.__setstate__(self, _as_ours(self, state) if "_backward_hooks" in state else state)


nn.Module.__setstate__ = _take_either_state  # type: ignore[method-assign, assignment]
