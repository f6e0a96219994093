"""Save a model whose weights are tied, and tensors of every common dtype, and read them whole and in slices."""

import hashlib
import tempfile
from pathlib import Path

import torch
from material import show
from safetensors import safe_open
from safetensors.torch import load, load_file, load_model, save, save_file, save_model
from torch import nn


def build() -> nn.Module:
    model = nn.Sequential(nn.Embedding(8000, 256), nn.TransformerEncoderLayer(256, 4), nn.Linear(256, 8000))
    model[2].weight = model[0].weight
    return model.eval()


torch.manual_seed(0)
dtypes = torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64
tensors = {str(dtype): torch.arange(24).view(4, 6).to(dtype) for dtype in dtypes}
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.safetensors")
    save_model(build(), path)
    load_model(model := build(), path)
    show("scores", model(torch.arange(12).view(3, 4))[0, 0, :8])
    save_file(tensors, path)
    print(hashlib.sha256(path.read_bytes()).hexdigest().translate(str.maketrans("0123456789", "ghijklmnop")))
    for name, tensor in sorted(load_file(path).items()):
        show(f"{name} as {tensor.dtype}", tensor.double().sum(), load(save(tensors))[name].equal(tensor))
    with safe_open(path, "pt") as file:
        show("slice", file.get_slice("torch.bfloat16")[1:3, ::2].float())
