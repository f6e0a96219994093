"""Preparing modules for the transforms."""

from collections.abc import Sequence

from microtorch.core.tensor import Tensor
from microtorch.nn.modules.module import Module
from microtorch.nn.modules.normalization import _BatchNorm
from microtorch.ops.moving.joining import stack


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the parameters and the buffers of modules of one kind, each stacked into a new leaf, to map over."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise RuntimeError("stack_module_state: expected some modules, all of one class and all training or none")

    def stacked(tables: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        if len({tuple((name, x.requires_grad) for name, x in table.items()) for table in tables}) > 1:
            raise RuntimeError("stack_module_state: the modules' tensors differ in their names or in requires_grad")
        return {
            name: stack([table[name].detach() for table in tables]).requires_grad_(first.requires_grad)
            for name, first in tables[0].items()
        }

    parameters = stacked([dict(model.named_parameters()) for model in models])
    return parameters, stacked([dict(model.named_buffers()) for model in models])


def replace_all_batch_norm_modules_(root: Module) -> Module:
    """Stop every batch norm from keeping running statistics, which the samples of `vmap` could not share."""
    for module in root.modules():
        if isinstance(module, _BatchNorm):
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root
