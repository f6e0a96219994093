"""Search a grid of settings for a classifier of digits, in a scikit-learn pipeline, and pickle the best."""

import pickle

import torch
from material import digits, show
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from skorch.callbacks import GradientNormClipping, LRScheduler
from torch import nn


class Classifier(nn.Sequential):
    def __init__(self, width: int = 32) -> None:
        super().__init__(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 10))


torch.manual_seed(0)
images, labels = digits()
net = NeuralNetClassifier(
    Classifier,
    criterion=nn.CrossEntropyLoss,
    max_epochs=8,
    lr=0.1,
    optimizer__momentum=0.9,
    iterator_train__shuffle=True,
    callbacks=[LRScheduler("StepLR", step_size=4), GradientNormClipping(1.0)],
    verbose=0,
)
search = GridSearchCV(make_pipeline(StandardScaler(), net), {"neuralnetclassifier__module__width": [16, 64]}, cv=3)
search.fit(images, labels)
best = pickle.loads(pickle.dumps(search.best_estimator_))
show("scores", search.cv_results_["mean_test_score"])
show("losses", best[-1].history[:, "train_loss"], best[-1].history[:, "valid_loss"])
show("probabilities", best.predict_proba(images[:1]))
