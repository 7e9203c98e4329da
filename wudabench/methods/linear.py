"""A control: L2-regularised logistic regression on the noisy source labels."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.utils.extmath import row_norms
from torch import Tensor

from wudabench.errors import UserError
from wudabench.methods.base import Method
from wudabench.networks.families import Networks
from wudabench.sparse_rows import Inputs

# The logit of a class that no source sample is labelled with.
ABSENT_CLASS_LOGIT = -1e4
# The number of cross-validation folds in the search for C.
FOLD_COUNT = 3
# The iteration limit of each L-BFGS fit.
MAX_SOLVER_ITERATIONS = 1000
# Candidates for C, times the total variance of the inputs; strongest penalty first.
SCALED_C_GRID = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
# The search stops after this many successive candidates that are worse than the best one.
MAX_WORSE_CANDIDATES = 2


def fit_regression(
    model: LogisticRegression, inputs: Any, labels: np.ndarray, inverse_strength: float
) -> None:
    """Fit `model` by minimising C × the summed log loss + ½‖w‖², where C is `inverse_strength`."""
    model.fit(inputs, labels, sample_weight=np.full(len(labels), inverse_strength))


def select_inverse_strength(inputs: Any, labels: np.ndarray) -> float:
    """Return the C with the highest cross-validated accuracy on the noisy `labels`.

    `inputs` is an array or a sparse matrix [sample, feature].
    """
    splitter = KFold(min(FOLD_COUNT, len(labels)), shuffle=True, random_state=0)
    folds = [
        (LogisticRegression(max_iter=MAX_SOLVER_ITERATIONS, warm_start=True), train, test)
        for train, test in splitter.split(labels)
        if len(np.unique(labels[train])) > 1
    ]
    mean = np.asarray(inputs.mean(axis=0)).ravel()
    variance = max(row_norms(inputs, squared=True).mean() - mean @ mean, 1e-12)
    correct_counts = []
    for index, scaled_c in enumerate(SCALED_C_GRID):
        correct_count = 0
        for model, train, test in folds:
            fit_regression(model, inputs[train], labels[train], scaled_c / variance)
            correct_count += np.sum(model.predict(inputs[test]) == labels[test])
        correct_counts.append(correct_count)
        if index - np.argmax(correct_counts) >= MAX_WORSE_CANDIDATES:
            break
    return SCALED_C_GRID[np.argmax(correct_counts)] / variance


def compute_mean_shift(source: Any, target: Any) -> np.ndarray:
    """Return the mean of `source` minus that of `target`, both [sample, feature]."""
    return np.asarray(source.mean(axis=0) - target.mean(axis=0)).ravel()


class LinearControl(Method):
    """Fitted by L-BFGS at the end of its only epoch.

    Like batch norm in the other methods, it centres the target on the target's mean.
    """

    capturable = False

    def __init__(self, networks: Networks) -> None:
        super().__init__(networks)
        if len(networks.input_shape) != 1:
            raise UserError(
                f"the method `linear` requires vectors, got images of shape "
                f"{networks.input_shape}; set a `backbone` with finetune=false, or choose "
                "another method"
            )
        self.epochs = 1
        self.layer = networks.linear("linear", networks.input_shape[0], networks.classes)

    def draw_epoch(self) -> list[Tensor]:
        return []

    def update(self) -> None:
        """Do nothing: `end_epoch` fits the model."""

    @torch.no_grad()
    def end_epoch(self) -> None:
        weight = self.layer.weight.zero_()
        bias = self.layer.bias.fill_(ABSENT_CLASS_LOGIT)
        for run, labels in enumerate(self.data.source.labels):
            source, target = self.data.host_rows(run)
            if not scipy.sparse.issparse(source):  # L-BFGS converges far sooner on centred inputs.
                source = source - source.mean(axis=0)
            inverse_strength = select_inverse_strength(source, labels.numpy())
            model = LogisticRegression(max_iter=MAX_SOLVER_ITERATIONS)
            fit_regression(model, source, labels.numpy(), inverse_strength)
            intercept = model.intercept_ + model.coef_ @ compute_mean_shift(source, target)
            # With two classes, scikit-learn fits only the second logit; the first is zero.
            bias[run, 0, model.classes_] = 0
            fitted_classes = model.classes_[-len(model.coef_) :]
            weight[run][:, fitted_classes] = torch.from_numpy(model.coef_.T).to(weight)
            bias[run, 0, fitted_classes] = torch.from_numpy(intercept).to(bias)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"linear": self.layer(inputs)}
