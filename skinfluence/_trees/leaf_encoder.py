"""Leaf indicators as features: with fixed splits, a tree ensemble is linear in them."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.ensemble import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._sklearn.cloning import CloneMixin, clone_estimator, is_from_library
from .._sklearn.inputs import count_rows
from .._sklearn.pipeline.leaf_encoders import BaseLeafEncoder, has_frozen_estimator
from .._sklearn.pipeline.transformers import apply_transformers, get_pipeline_transformers
from .._sklearn.routing import prepare_fit_params
from .._sklearn.wrappers import get_wrapped_estimator, is_hyperparameter_search
from .._utils.arrays import canonicalize_sparse
from .._utils.typing import Array, Data, Estimator, IndexArray

_HIST_GRADIENT_BOOSTING_TYPES = HistGradientBoostingClassifier | HistGradientBoostingRegressor
# Bounds the relative rounding error of one sum, one difference and one exp-log round trip.
_MAX_RELATIVE_ROUNDING_ERROR = 4 * np.finfo(np.float64).eps


class LeafEncoder(BaseLeafEncoder, CloneMixin):
    """Encode each row by the leaves that it reaches in a tree ensemble.

    A linear model on these columns is a surrogate for the trees that can be explained. Its
    influences rank the training rows, but their magnitudes differ from those of a refit of the
    trees, which would also change the splits. `InfluenceExplainer` holds this transformer fixed,
    together with the transformers before it.

    Parameters
    ----------
    estimator : estimator
        One of scikit-learn's trees, forests or gradient boosters, or a scikit-learn estimator
        of LightGBM, XGBoost or CatBoost. It may be last in a pipeline, or inside a search. A copy
        is fitted in `fit`, unless it is fitted already and wrapped in ``FrozenEstimator``.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy, or the frozen estimator.
    n_leaves_ : ndarray of shape (n_trees,)
        The number of columns for each tree: its leaves that a row reached in `fit`. A booster
        may grow one tree for each class in each round.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if `X` had any.

    Notes
    -----
    ``HistGradientBoosting`` does not expose leaf indices, so a leaf is identified by its
    increment to the staged prediction. Leaves of one tree with equal values share a column.

    See Also
    --------
    InfluenceExplainer : Compute the influence of training rows on a model.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> from sklearn.frozen import FrozenEstimator
    >>> from skinfluence import LeafEncoder
    >>> X, y = load_iris(return_X_y=True)
    >>> forest = RandomForestClassifier(3, max_depth=1, random_state=0).fit(X, y)
    >>> encoder = LeafEncoder(FrozenEstimator(forest)).fit(X)
    >>> encoder.transform(X[:1]).toarray()
    array([[1., 0., 1., 0., 1., 0.]])
    """

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Fit the trees unless they are frozen, and record the leaves that the rows reach.

        Parameters
        ----------
        X : array-like, frame or sparse matrix of shape (n_samples, n_features)
            Training rows, in any format that the estimator accepts.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            Their labels. Frozen trees need none.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights for fitting the trees. Frozen trees ignore them.

        Returns
        -------
        self : LeafEncoder
            The fitted encoder.
        """
        _check_is_tree_estimator(self.estimator)
        X = canonicalize_sparse(X)
        if isinstance(self.estimator, FrozenEstimator):
            check_is_fitted(self.estimator.estimator)
            fitted = self.estimator
        else:
            fitted = clone_estimator(self.estimator)
            weights = None if sample_weight is None else np.array(sample_weight, np.float64)
            with prepare_fit_params(fitted, weights, None, {}) as fit_params:
                fitted.fit(X, y, **fit_params)
        self._leaf_id_intervals = [
            _LeafIdIntervals.from_leaf_ids(leaf_ids) for leaf_ids in _iter_leaf_ids(fitted, X)
        ]
        validate_data(self, X, skip_check_array=True)
        self.estimator_ = fitted
        self.n_leaves_ = np.array(
            [len(intervals.lower_bounds) for intervals in self._leaf_id_intervals]
        )
        return self

    def transform(self, X: Data) -> sparse.csr_matrix:
        """One-hot encode the leaf that each row reaches in each tree.

        Parameters
        ----------
        X : array-like, frame or sparse matrix of shape (n_samples, n_features)
            Rows, in any format that the estimator accepts.

        Returns
        -------
        leaves : sparse matrix of shape (n_samples, ``n_leaves_.sum()``)
            A one for each tree, or only zeros for a leaf that no row reached in `fit`.
        """
        check_is_fitted(self)
        X = canonicalize_sparse(X)
        leaf_ids_per_tree = list(_iter_leaf_ids(self.estimator_, X))
        # Validate after the estimator has, because its errors about X are more specific.
        validate_data(self, X, skip_check_array=True, reset=False)
        if len(leaf_ids_per_tree) != len(self._leaf_id_intervals):
            raise ValueError(
                f"The estimator has {len(leaf_ids_per_tree)} trees, but had "
                f"{len(self._leaf_id_intervals)} when this LeafEncoder was fitted. "
                "Fit the encoder again."
            )
        leaf_indices = np.column_stack(
            list(
                map(_LeafIdIntervals.find_leaf_indices, self._leaf_id_intervals, leaf_ids_per_tree)
            )
        )
        is_known = leaf_indices >= 0
        column_offsets = np.cumsum(self.n_leaves_) - self.n_leaves_
        column_indices = (leaf_indices + column_offsets)[is_known]
        indptr = np.concatenate([[0], np.cumsum(is_known.sum(axis=1))])
        shape = (len(leaf_indices), self.n_leaves_.sum())
        return sparse.csr_matrix((np.ones(len(column_indices)), column_indices, indptr), shape)

    def get_feature_names_out(self, input_features: Data = None) -> Array:
        """Return the column names ``tree0_leaf0``, ``tree0_leaf1`` and so on.

        Parameters
        ----------
        input_features : array-like of str, default=None
            Only compared with the columns seen in `fit`.

        Returns
        -------
        names : ndarray of shape (``n_leaves_.sum()``,)
            Each tree's leaves are numbered from 0, in the order of their node indices or, for
            ``HistGradientBoosting``, of their values.
        """
        check_is_fitted(self)
        if input_features is not None:
            n_features_in = getattr(self, "n_features_in_", len(input_features))
            feature_names_in: Data = getattr(self, "feature_names_in_", input_features)
            if not np.array_equal(input_features, feature_names_in):
                raise ValueError("input_features is not equal to feature_names_in_.")
            if len(input_features) != n_features_in:
                raise ValueError(f"input_features should have length equal to {n_features_in}.")
        names = [
            f"tree{tree}_leaf{leaf}"
            for tree, n_leaves in enumerate(self.n_leaves_)
            for leaf in range(n_leaves)
        ]
        return np.array(names, object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if hasattr(self.estimator, "__sklearn_tags__"):
            estimator_tags = get_tags(self.estimator)
            tags.input_tags.allow_nan = estimator_tags.input_tags.allow_nan
            tags.input_tags.sparse = estimator_tags.input_tags.sparse
            tags.target_tags.required = (
                estimator_tags.target_tags.required and not has_frozen_estimator(self)
            )
        return tags


class _LeafIds(NamedTuple):
    """Values, (n,), that identify each row's leaf in one tree, and their absolute error bound."""

    values: Array
    error_bound: Array | float = 0.0


class _LeafIdIntervals(NamedTuple):
    """Disjoint intervals in ascending order, each containing the IDs of one leaf of a tree."""

    lower_bounds: Array
    upper_bounds: Array

    @classmethod
    def from_leaf_ids(cls, leaf_ids: _LeafIds) -> "_LeafIdIntervals":
        """Merge consecutive IDs that differ by at most twice the largest error bound."""
        values = np.unique(leaf_ids.values)
        max_error = np.max(leaf_ids.error_bound)
        is_boundary = np.diff(values) > 2 * max_error
        return cls(
            values[np.r_[True, is_boundary]] - max_error,
            values[np.r_[is_boundary, True]] + max_error,
        )

    def find_leaf_indices(self, leaf_ids: _LeafIds) -> IndexArray:
        """Return the index of the interval nearest to each ID, (n,).

        The index is -1 if the distance to that interval exceeds the ID's error bound.
        """
        last_index = len(self.lower_bounds) - 1
        upper_index = np.minimum(np.searchsorted(self.upper_bounds, leaf_ids.values), last_index)
        lower_index = np.maximum(upper_index - 1, 0)
        is_lower_nearer = (
            leaf_ids.values - self.upper_bounds[lower_index]
            < self.lower_bounds[upper_index] - leaf_ids.values
        )
        nearest_index = np.where(is_lower_nearer, lower_index, upper_index)
        distance = np.maximum(
            self.lower_bounds[nearest_index] - leaf_ids.values,
            leaf_ids.values - self.upper_bounds[nearest_index],
        )
        return np.where(distance <= leaf_ids.error_bound, nearest_index, -1)


def _iter_leaf_ids(model: Estimator, X: Data) -> Iterator[_LeafIds]:
    """Yield the leaf IDs of the rows of X for each tree of a fitted `model`."""
    if isinstance(model, FrozenEstimator):
        return _iter_leaf_ids(model.estimator, X)
    if isinstance(model, Pipeline):
        return _iter_leaf_ids(
            get_wrapped_estimator(model), apply_transformers(get_pipeline_transformers(model), X)
        )
    if is_hyperparameter_search(model):
        return _iter_leaf_ids(model.best_estimator_, X)
    if isinstance(model, _HIST_GRADIENT_BOOSTING_TYPES):
        return _iter_staged_leaf_ids(model, X)
    # A search may have selected an estimator that is not tree-based.
    _check_is_tree_estimator(model)
    node_indices = np.reshape(_predict_leaf_node_indices(model, X), (count_rows(X), -1))
    return (_LeafIds(column.astype(np.float64)) for column in node_indices.T)


def _predict_leaf_node_indices(model: Estimator, X: Data) -> Array:
    _check_column_order(model, X)
    if _is_lightgbm_estimator(model):
        return model.predict(X, pred_leaf=True)
    if is_from_library(model, "catboost"):
        return model.calc_leaf_indexes(X)
    if isinstance(model, GradientBoostingClassifier | GradientBoostingRegressor):
        # ``apply`` passes X to trees fitted without feature names, which would warn about them.
        X = check_array(X, accept_sparse="csr", dtype=np.float32)
    return model.apply(X)


def _iter_staged_leaf_ids(model: Estimator, X: Data) -> Iterator[_LeafIds]:
    """Yield leaf values as IDs: ``raw[t] − raw[t − 1]`` for the staged raw predictions.

    Rows in one leaf add the same value to different partial sums, so their differences agree
    only up to ``_MAX_RELATIVE_ROUNDING_ERROR * (|raw[t − 1]| + |raw[t]| + min_magnitude)``.
    """
    # With a log link, exp and log leave an absolute error even if the raw prediction is near 0.
    min_magnitude = 0.0
    if isinstance(model, HistGradientBoostingClassifier):
        staged_predictions = model.staged_decision_function(X)
    elif model.loss in ("poisson", "gamma"):
        staged_predictions = map(np.log, model.staged_predict(X))
        min_magnitude = 1.0
    else:
        staged_predictions = model.staged_predict(X)
    previous_raw: Array | float = 0.0
    for stage in staged_predictions:
        current_raw = np.array(stage).reshape(len(stage), -1).T
        error_bound = _MAX_RELATIVE_ROUNDING_ERROR * (
            np.abs(previous_raw) + np.abs(current_raw) + min_magnitude
        )
        yield from map(_LeafIds, current_raw - previous_raw, error_bound)
        previous_raw = current_raw


def _is_lightgbm_estimator(model: Estimator) -> bool:
    return any(cls.__name__ == "LGBMModel" for cls in type(model).__mro__)


def _check_is_tree_estimator(estimator: Estimator) -> None:
    if isinstance(estimator, type):
        raise TypeError(f"Pass an estimator, {estimator.__name__}(), rather than its class.")
    model = estimator
    while isinstance(model, FrozenEstimator | Pipeline) or is_hyperparameter_search(model):
        model = get_wrapped_estimator(model)
    has_leaves = (
        isinstance(model, _HIST_GRADIENT_BOOSTING_TYPES)
        or _is_lightgbm_estimator(model)
        or is_from_library(model, "catboost")
        or hasattr(model, "apply")
    )
    is_linear = getattr(model, "booster", None) == "gblinear"
    if not has_leaves or is_linear or not hasattr(model, "fit"):
        raise TypeError(
            f"LeafEncoder cannot read leaves from this {type(model).__name__}. It supports "
            "scikit-learn's trees, forests and gradient boosters, and the scikit-learn estimators "
            "of LightGBM, CatBoost and XGBoost with a tree booster."
        )
    if _is_lightgbm_estimator(model):
        _check_has_constant_leaves(model)


def _check_has_constant_leaves(model: Estimator) -> None:
    params = model.get_params()
    for name in ("linear_tree", "linear_trees"):
        # LightGBM converts each value to a string, and parses these two as true.
        if str(params.get(name)).lower() in ("true", "+"):
            raise ValueError(
                f"{type(model).__name__}({name}={params[name]!r}) fits a linear model in each "
                "leaf, so its predictions are not linear in the leaf indicators. Use "
                f"{name}=False, or InfluenceExplainer(model, method='refit')."
            )


def _check_column_order(model: Estimator, X: Data) -> None:
    """Reject permuted columns, which some boosters would read by position."""
    input_names = [str(name) for name in getattr(X, "columns", ())]
    names_attribute = (
        "feature_names_" if is_from_library(model, "catboost") else "feature_names_in_"
    )
    fitted_names = [str(name) for name in getattr(model, names_attribute, ())]
    if _is_lightgbm_estimator(model):
        # LightGBM stores feature names with underscores instead of spaces.
        input_names = [name.replace(" ", "_") for name in input_names]
    if input_names != fitted_names and sorted(input_names) == sorted(fitted_names):
        raise ValueError(
            f"The columns of X must be in the same order as when {type(model).__name__} was fitted."
        )
