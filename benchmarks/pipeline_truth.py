"""Ground truth for the pipeline sweep: scikit-learn's refits, to a tight tolerance."""

from dataclasses import dataclass

import numpy as np
from pipeline_cases import DECISION_THRESHOLD, FOLDS, LabeledData
from scipy.special import xlogy
from sklearn import config_context
from sklearn import linear_model as lm
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import PredefinedSplit
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC


@dataclass
class RefitResult:
    """A refit's results on the test rows, followed by the removed training rows.

    If no row was removed, all training rows follow the test rows.
    """

    outputs: np.ndarray
    losses: np.ndarray
    predictions: np.ndarray


class ReferenceRefitter:
    """Refits all transformers and the model of a `PipelineCase` on perturbed training sets.

    `best_params` holds the hyperparameters that a search selected, which stay fixed. With
    `reverse`, the rows are fitted in reverse order, to measure the reference's numerical noise.
    """

    def __init__(self, case, best_params, reverse=False):
        self.case, self.row_count = case, len(case.train.y)
        self.row_order = slice(None, None, -1 if reverse else 1)
        self.preprocessor, self.model = clone(case.pipeline).set_params(**best_params)
        set_tight_tolerance(self.model, is_high_dimensional=case.train.X.ndim == 1)
        self.sample_weight = (
            np.ones(self.row_count) if case.sample_weight is None else case.sample_weight
        )
        self.fold_indices = np.empty(self.row_count, int)
        for fold, (_, row_indices) in enumerate(FOLDS.split(self.fold_indices)):
            self.fold_indices[row_indices] = fold
        self.cv_param_names = [
            name for name in self.preprocessor.get_params() if name.endswith("encoder__cv")
        ]
        self.baseline_fit, self.loo_fit_cache = self.refit_without_rows([]), {}

    def refit_without_rows(self, row_indices):
        kept_indices = np.setdiff1d(np.arange(self.row_count), row_indices)
        train = self.case.train
        return self._fit_and_evaluate(
            train[kept_indices],
            self.sample_weight[kept_indices],
            self.fold_indices[kept_indices],
            row_indices,
        )

    def refit_without_each_row(self, row_indices):
        self.loo_fit_cache |= {
            index: self.refit_without_rows([index])
            for index in row_indices
            if index not in self.loo_fit_cache
        }
        return [self.loo_fit_cache[index] for index in row_indices]

    def refit_with_added_rows(self, row_indices):
        weights = np.append(self.sample_weight, np.ones(len(row_indices)))
        return self._fit_and_evaluate(self.case.train + self.case.additions[row_indices], weights)

    def refit_with_relabeled_row(self, row_index, label):
        X, y = self.case.train
        return self._fit_and_evaluate(
            LabeledData(X, np.where(np.arange(self.row_count) == row_index, label, y)),
            self.sample_weight,
            self.fold_indices,
        )

    def compute_self_influence(self, row_indices):
        n_test = len(self.case.test.y)
        loo_losses = [result.losses[n_test] for result in self.refit_without_each_row(row_indices)]
        return np.array(loo_losses) - self.baseline_fit.losses[n_test + row_indices]

    def _fit_and_evaluate(self, train, sample_weight, fold_indices=None, dropped_indices=()):
        """Fit the transformers and the model on `train`, and return their `RefitResult`."""
        preprocessor, model = clone(self.preprocessor), clone(self.model)
        train = train[self.row_order]
        # Each row keeps its TargetEncoder fold, so that the random split adds no variation.
        preprocessor.set_params(
            **{name: PredefinedSplit(fold_indices[self.row_order]) for name in self.cv_param_names}
        )
        X_train = preprocessor.fit_transform(*train)
        if self.case.sample_weight is None:
            model.fit(X_train, train.y)
        else:
            with config_context(enable_metadata_routing=isinstance(model, OneVsRestClassifier)):
                model.fit(X_train, train.y, sample_weight=sample_weight[self.row_order])
        evaluation_set = self.case.test + self.case.train[list(dropped_indices) or slice(None)]
        X = preprocessor.transform(evaluation_set.X)
        predictions = model.predict(X)
        if self.case.outer_wrapper == "threshold":
            predictions = model.classes_[1 * (model.predict_proba(X)[:, 1] >= DECISION_THRESHOLD)]
        return RefitResult(
            compute_model_output(model, X),
            compute_row_losses(model, X, evaluation_set.y),
            predictions,
        )


def set_tight_tolerance(model, is_high_dimensional):
    """Set the solver and tolerance of `model`, or of the estimator that it wraps, in place."""
    if isinstance(model, TransformedTargetRegressor):
        model = model.regressor
    elif isinstance(model, OneVsRestClassifier):
        with config_context(enable_metadata_routing=True):
            model = model.estimator.set_fit_request(sample_weight=True)
    if isinstance(model, LinearSVC):
        model.set_params(dual=True, tol=1e-10, max_iter=100_000)
    elif isinstance(model, lm.ElasticNet):
        model.set_params(tol=1e-13, max_iter=100_000)
    elif isinstance(model, lm.Ridge | lm.RidgeClassifier):
        # `tol` applies only to sparse data, which has an iterative solver.
        model.set_params(tol=1e-13)
    elif hasattr(model, "solver"):
        model.set_params(
            solver="newton-cg" if is_high_dimensional else "newton-cholesky", tol=1e-12
        )


def compute_model_output(model, X):
    return model.decision_function(X) if is_classifier(model) else model.predict(X)


def compute_row_losses(model, X, y):
    """Return each row's log loss, squared hinge loss, deviance or squared error, (n,)."""
    if hasattr(model, "predict_proba"):
        return -np.log(model.predict_proba(X)[y[:, None] == model.classes_])
    output = compute_model_output(model, X)
    if is_classifier(model):
        output = output.reshape(len(y), -1)
        slack = 1 - np.where(y[:, None] == model.classes_[-output.shape[1] :], output, -output)
        is_hinge = not isinstance(model, lm.RidgeClassifier)
        return np.mean((np.maximum(slack, 0) if is_hinge else slack) ** 2, axis=1)
    if isinstance(model, lm.PoissonRegressor):
        return 2 * (xlogy(y, y / output) - y + output)
    if isinstance(model, lm.GammaRegressor):
        return 2 * (np.log(output / y) + y / output - 1)
    return (output - y) ** 2
