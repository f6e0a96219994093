"""Classify photos with a pretrained ResNet-18, then fine-tune it on digits."""

import timm
import torch
from material import PHOTOS, digits, show
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2

torch.manual_seed(0)
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
prepare = create_transform(**resolve_model_data_config(model))
with torch.inference_mode():
    best = model(torch.stack([prepare(Image.open(path)) for path in PHOTOS])).softmax(-1).topk(5)
show("classes", best.indices)
show("probabilities", best.values)

images, labels = map(torch.from_numpy, digits())
images = torch.nn.functional.interpolate(images[:160].view(-1, 1, 8, 8), size=64, mode="bilinear").expand(-1, 3, -1, -1)
model.reset_classifier(10)  # batch norm stays frozen, as is usual with so few images
optimizer = create_optimizer_v2(model, "sgd", lr=1e-4, weight_decay=1e-4)
for batch in torch.arange(160).split(32):
    loss = LabelSmoothingCrossEntropy()(model(images[batch]), labels[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    show("loss", loss)
