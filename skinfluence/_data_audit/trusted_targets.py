"""Flag wrong numeric targets by comparing their residuals with those of trusted test rows."""

from copy import deepcopy

import numpy as np
from scipy.stats import false_discovery_control

from .._sklearn.inputs import count_rows
from .._utils.typing import Array, Data, Estimator, Frame

# On data without wrong targets, this is also the probability of any added flag.
_FALSE_DISCOVERY_RATE = 0.1


def add_trusted_target_flags(issues: Frame, model: Estimator, X_test: Data, y_test: Data) -> Frame:
    """Return the table of `label_issues`, with flags for residuals that trusted rows do not have.

    The training data alone cannot tell errors from a heavy tail, but t trusted rows can. A row with
    the out-of-sample residual r has the conformal p-value ``(1 + #{|trusted r| ≥ |r|}) / (t + 1)``.
    The Benjamini-Hochberg procedure turns those into q-values (Bates et al., 2023). A row with
    a small q-value is flagged, and its score is at least 1 − q.
    """
    test_shape = count_rows(y_test), -1
    trusted_residuals = np.asarray(y_test, float).reshape(test_shape)
    trusted_residuals = trusted_residuals - np.reshape(model.predict(deepcopy(X_test)), test_shape)
    residuals = np.subtract(issues["label"].tolist(), issues["alternative"].tolist(), dtype=float)
    trusted_sizes, sizes = map(_center_residuals, (trusted_residuals, residuals))
    column_p_values = [
        1 - np.searchsorted(np.sort(trusted), column) / (len(trusted) + 1)
        for trusted, column in zip(trusted_sizes, sizes, strict=True)
    ]
    # Bonferroni's correction for the columns of y.
    p_values = np.minimum(np.min(column_p_values, axis=0) * len(sizes), 1)
    q_values = false_discovery_control(p_values)
    is_flagged = q_values <= _FALSE_DISCOVERY_RATE
    scores = np.maximum(issues["score"].to_numpy(), np.where(is_flagged, 1 - q_values, 0))
    issues = issues.assign(score=scores, is_issue=issues["is_issue"].to_numpy() | is_flagged)
    return issues.iloc[np.argsort(-scores, kind="stable")]


def _center_residuals(residuals: Array) -> Array:
    """Return distances from the median, (outputs, rows), since wrong targets bias a model."""
    columns = residuals.reshape(len(residuals), -1).T
    return np.abs(columns - np.median(columns, axis=1, keepdims=True))
