"""A linear reference model of the true labels, against which the training labels are scored."""

import numpy as np
from scipy import sparse
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize

from ..._utils.typing import Array, Matrix
from ..._utils.warning_filters import suppress_warnings
from .columns import ColumnSet
from .index import ConditionIndex

_FOLD_COUNT = 3
# Heuristic: the norm of a row's words, which sets their penalty relative to other columns.
_TEXT_NORM = 3.0
# Heuristic: the weight of the uniform distribution in each predicted probability.
_PROBABILITY_SMOOTHING = 0.02
_MAX_ITERATIONS = 40


def build_reference_features(column_set: ColumnSet, index: ConditionIndex) -> Matrix:
    """Encode the estimator's input, (N, p): normal scores, one-hot categories and words."""
    dense_columns, blocks = [np.zeros(index.row_count)], []
    for column in column_set.columns:
        if column.source != "feature":
            continue
        if column.kind == "category":
            blocks.append(index.value_indicators[column])
        elif column.kind == "text":
            blocks.append(index.value_indicators[column] * 1.0)
            if blocks[-1].shape[1]:
                blocks[-1] = _TEXT_NORM * normalize(blocks[-1])
        else:
            dense_columns.append(_compute_normal_scores(column.values, index.train_count))
    if column_set.sparse_columns is not None:
        matrix = column_set.sparse_columns.matrix.copy()
        matrix.data = np.nan_to_num(matrix.data)
        blocks.append(_TEXT_NORM * normalize(matrix))
    dense = np.column_stack(dense_columns)
    if not blocks:
        return dense
    features = sparse.csr_matrix(sparse.hstack([sparse.csr_array(dense), *blocks]))
    return features.toarray() if 3 * features.nnz > np.prod(features.shape) else features


def predict_out_of_fold(
    features: Matrix, y: Array, class_count: int, weights: Array, train_count: int
) -> Array:
    """Predict each row by a model that was fitted on the other folds' rows with positive weight.

    `y`, (N,), holds class indices, or targets if `class_count` is 0. Returns probabilities,
    (N, class_count), or predicted targets, (N, 1).
    """
    rng = np.random.default_rng(0)
    folds = np.concatenate([rng.permutation(n) for n in (train_count, len(y) - train_count)])
    folds %= _FOLD_COUNT
    predictions = np.zeros((len(y), max(class_count, 1)))
    for fold in range(_FOLD_COUNT):
        fit_rows = np.flatnonzero((folds != fold) & (weights > 0))
        test_rows = np.flatnonzero(folds == fold)
        if len(np.unique(y[fit_rows])) < 2:
            continue
        model = LogisticRegression(C=0.3, max_iter=_MAX_ITERATIONS) if class_count else Ridge(3.0)
        # A ranking of candidates does not require convergence.
        with suppress_warnings():
            model.fit(features[fit_rows], y[fit_rows], sample_weight=weights[fit_rows])
        if class_count:
            predictions[np.ix_(test_rows, model.classes_)] = model.predict_proba(
                features[test_rows]
            )
        else:
            predictions[test_rows, 0] = model.predict(features[test_rows])
    if not class_count:
        return predictions
    predictions += _PROBABILITY_SMOOTHING / class_count
    return predictions / predictions.sum(axis=1, keepdims=True)


def _compute_normal_scores(values: Array, train_count: int) -> Array:
    """Map `values` to the normal quantiles of their ranks in the training rows; NaN to 0."""
    known = np.sort(values[:train_count][np.isfinite(values[:train_count])])
    if not len(known):
        return np.zeros(len(values))
    scores = np.interp(values, known, ndtri(rankdata(known) / (len(known) + 1)))
    return np.nan_to_num(scores)
