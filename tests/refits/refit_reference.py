"""Small data sets, and refits by scikit-learn alone, for the tests of ``method="refit"``."""

import numpy as np
from sklearn.base import clone
from sklearn.metrics import hinge_loss, log_loss

from skinfluence import InfluenceExplainer

N_TRAIN = 18
rng = np.random.default_rng(0)
X_all = rng.normal(size=(N_TRAIN + 4, 3))
target_all = X_all[:, 0] - X_all[:, 1] / 2 + rng.normal(size=len(X_all))
X, X_test = np.split(X_all, [N_TRAIN])
TARGETS_ALL = {
    "real": target_all,
    "positive": np.exp(target_all / 2),
    "two real": np.column_stack([target_all, X_all[:, 2] + target_all**2]),
    "binary": (target_all > 0).astype(int),
    "names": np.array(["low", "middle", "high"])[np.argsort(np.argsort(target_all)) * 3 // 22],
    "multilabel": np.column_stack([target_all > 0, X_all[:, 2] > 0]).astype(int),
}
WEIGHTS = rng.uniform(0.5, 2, N_TRAIN)


def get_targets(name):
    return np.split(TARGETS_ALL[name], [N_TRAIN])


def fit_explainer(model, X, y, sample_weight=None, groups=None, **params):
    explainer = InfluenceExplainer(model, method="refit", **{"random_state": 0} | params)
    return explainer.fit(X, y, sample_weight, groups)


def fit_without(model, X, y, rows, **fit_params):
    kept = np.delete(np.arange(len(y)), rows)
    X, y = (data.iloc[kept] if hasattr(data, "iloc") else data[kept] for data in (X, y))
    return clone(model).fit(X, y, **{name: value[kept] for name, value in fit_params.items()})


def compute_changes(model, X, y, evaluate, groups=None, **fit_params):
    """Return ``evaluate(refit) - evaluate(fit)``, with one group on each index of the last axis."""
    groups = range(len(y)) if groups is None else groups
    before, *after = (
        evaluate(fit_without(model, X, y, rows, **fit_params)) for rows in [[], *groups]
    )
    return np.stack([values - before for values in after], axis=-1)


def compute_log_losses(model, X, y):
    pairs = zip(np.asarray(y), model.predict_proba(X), strict=True)
    return np.array([log_loss([label], [proba], labels=model.classes_) for label, proba in pairs])


def compute_hinge_losses(model, X, y):
    scores = model.decision_function(X)
    if scores.ndim == 1:
        return np.maximum(1 - np.where(y == model.classes_[1], scores, -scores), 0)
    return np.array([hinge_loss(y[[i]], scores[[i]], labels=model.classes_) for i in range(len(y))])


def compute_squared_errors(model, X, y):
    return ((model.predict(X) - y) ** 2).reshape(len(y), -1).mean(axis=1)
