"""Train a ResNet on a folder of images, augmented by both APIs of transforms, and move boxes and masks with a photo."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from material import PHOTOS, digits, show
from PIL import Image
from torchvision import datasets, models, ops, transforms, tv_tensors, utils
from torchvision.transforms import v2

torch.manual_seed(0)
older = transforms.Compose([
    transforms.Resize(36), transforms.RandomCrop(32), transforms.ColorJitter(0.2, 0.2), transforms.ToTensor(),
    transforms.RandomErasing(), transforms.Normalize([0.3] * 3, [0.4] * 3),
])  # fmt: skip
newer = v2.Compose([
    v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.RandomResizedCrop(32, (0.7, 1)), v2.RandomHorizontalFlip(),
    v2.RandomRotation(10, v2.InterpolationMode.BILINEAR), v2.GaussianBlur(3), v2.Normalize([0.3] * 3, [0.4] * 3),
])  # fmt: skip
model = models.resnet18(num_classes=10, zero_init_residual=True)
optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
with tempfile.TemporaryDirectory() as root:
    for number, (pixels, label) in enumerate(zip(*(part[:192] for part in digits()))):
        Path(root, str(label)).mkdir(exist_ok=True)
        Image.fromarray((pixels.reshape(8, 8) * 255).astype(np.uint8)).save(f"{root}/{label}/{number}.png")
    for transform in older, newer:
        for images, labels in torch.utils.data.DataLoader(datasets.ImageFolder(root, transform), 64, shuffle=True):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            show("batch", images.mean(), images.std(), loss)
    utils.save_image(images, f"{root}/grid.png", normalize=True)
    show("grid", np.mean(Image.open(f"{root}/grid.png")))

photo = v2.ToImage()(Image.open(PHOTOS[0]))
boxes = tv_tensors.BoundingBoxes([[90, 40, 300, 380], [200, 200, 600, 400]], format="XYXY", canvas_size=(427, 640))
together = v2.Compose([v2.RandomZoomOut(p=1), v2.RandomHorizontalFlip(1), v2.Resize((224, 224)), v2.RandomPosterize(4)])
sample = together(photo, boxes)
print(*(type(part).__name__ for part in (*sample, sample[0] + 1, sample[1].clone())))
show("photo", sample[0].float().mean(), sample[1], ops.box_iou(sample[1], sample[1]))
show("mask", v2.RandomAffine(20, (0.1, 0.1))(photo, tv_tensors.Mask(photo[0] > 128))[1].float().mean())
show("augmented", [v2.RandAugment()(photo[:, ::4, ::4]).float().mean().item() for _ in range(20)])
with torch.no_grad():
    for name in "mobilenet_v3_small", "shufflenet_v2_x0_5":
        show(name, models.get_model(name)(images[:8]).std())
