"""An alternative explanation to label noise: class boundaries that are quadratic in the logits.

A linear model cannot separate a class that lies on both sides of another. Error rates between the
classes can mimic that shape, and would then flag many correct labels.
"""

import warnings
from itertools import combinations_with_replacement

import numpy as np
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from ..._utils.typing import Array, IndexArray

# The number of principal components of the logits that are used linearly, and in products.
_MAX_LINEAR_COMPONENTS = 8
_MAX_QUADRATIC_COMPONENTS = 3
# If those components explain less of the variance, their fit cannot compete with the logits.
_MIN_EXPLAINED_VARIANCE_RATIO = 0.95
# With more classes they rarely explain enough, and the decomposition is expensive.
_MAX_CLASS_COUNT = 30
# In products, each component is clipped at this number of standard deviations.
_MAX_COMPONENT_Z_SCORE = 3


def fit_quadratic_calibration(
    logits: Array, labels: IndexArray, sample_indices: IndexArray
) -> tuple[Array, float]:
    """Fit a logistic regression to the labels at `sample_indices`, quadratic in `logits`, (C, n).

    Its F features are the whitened leading principal components of the logits, and their pairwise
    products. Return its logits, (C, n), and its log likelihood minus ``(C − 1) (F − 1)``, Akaike's
    penalty for the extra parameters. If the fit is skipped, return `logits` and −∞.
    """
    C, n = logits.shape
    if C > _MAX_CLASS_COUNT or len(np.unique(labels[sample_indices])) < C:
        return logits, -np.inf
    centered_logits = logits - logits.mean(axis=0)
    centered_logits -= centered_logits.mean(axis=1, keepdims=True)
    axes, variances, _ = np.linalg.svd(centered_logits @ centered_logits.T / n)
    component_count = min(_MAX_LINEAR_COMPONENTS, np.sum(variances > 1e-6 * variances[0]))
    if variances[:component_count].sum() <= _MIN_EXPLAINED_VARIANCE_RATIO * variances.sum():
        return logits, -np.inf

    components = (
        axes[:, :component_count] / np.sqrt(variances[:component_count])
    ).T @ centered_logits
    pairs = combinations_with_replacement(
        np.clip(
            components[:_MAX_QUADRATIC_COMPONENTS], -_MAX_COMPONENT_Z_SCORE, _MAX_COMPONENT_Z_SCORE
        ),
        2,
    )
    features = np.vstack([components, *(a * b for a, b in pairs)]).T
    model = LogisticRegression(C=10, tol=1e-3, max_iter=60)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(features[sample_indices], labels[sample_indices])
    quadratic_logits = model.decision_function(features).T
    if C == 2:
        quadratic_logits = np.vstack([-quadratic_logits, quadratic_logits]) / 2
    log_proba = log_softmax(quadratic_logits, axis=0)
    log_likelihood = log_proba[labels[sample_indices], sample_indices].sum()
    return quadratic_logits, float(log_likelihood - (C - 1) * (features.shape[1] - 1))
