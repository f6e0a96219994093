"""Score classifiers, regressions, rankings and images, a batch at a time."""

import numpy as np
import torch
from material import PHOTOS, digits, show
from PIL import Image
from torchmetrics import MetricCollection, classification, image, regression, retrieval, text

torch.manual_seed(0)
images, labels = map(torch.from_numpy, digits())
centres = torch.stack([images[labels == digit].mean(0) for digit in range(10)])
scores = (-(images[:, None] - centres).square().sum(-1)).softmax(-1)
kinds = "Accuracy F1Score AUROC AveragePrecision CalibrationError CohenKappa MatthewsCorrCoef ConfusionMatrix"
classes = MetricCollection([getattr(classification, f"Multiclass{kind}")(10) for kind in kinds.split()])
kinds = "MeanSquaredError R2Score PearsonCorrCoef SpearmanCorrCoef ExplainedVariance"
numbers = MetricCollection([getattr(regression, kind)() for kind in kinds.split()])
rankings = MetricCollection([retrieval.RetrievalMAP(), retrieval.RetrievalNormalizedDCG()])
for batch in torch.randperm(len(labels)).split(64):
    classes(scores[batch], labels[batch])
    numbers(scores[batch] @ torch.arange(10.0), labels[batch].float())
    rankings.update(scores[batch, 3], labels[batch] == 3, indexes=batch % 20)
for name, value in {**classes.compute(), **numbers.compute(), **rankings.compute()}.items():
    show(name, value)

photos = torch.from_numpy(np.stack([Image.open(path).resize((320, 213)) for path in PHOTOS])).permute(0, 3, 1, 2) / 255
noisy = (photos + 0.1 * torch.randn(photos.shape)).clamp(0, 1)
for metric in image.StructuralSimilarityIndexMeasure(data_range=1.0), image.PeakSignalNoiseRatio(data_range=1.0):
    show(type(metric).__name__, metric(noisy, photos))
show("Perplexity", text.Perplexity()(scores.log()[None], labels[None]))
