"""Base class for meta-estimators that delegate prediction to a wrapped estimator."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from sklearn.base import MetaEstimatorMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._utils.arrays import canonicalize_sparse
from .._utils.typing import Array, Data, Estimator
from .cloning import CloneMixin
from .wrappers import iter_wrappers


def _make_has_method_check(method_name: str) -> Callable[["DelegatingMetaEstimator"], bool]:
    return lambda self: hasattr(getattr(self, "estimator_", self.estimator), method_name)


class DelegatingMetaEstimator(MetaEstimatorMixin, CloneMixin):
    estimator: Estimator
    estimator_: Estimator

    # By default, groups that are routed to an outer splitter are not passed to fit.
    __metadata_request__fit = {"groups": False}

    def predict(self, X: Data) -> Array:
        """Call the fitted estimator's ``predict``.

        See Also
        --------
        predict_proba : The predicted class probabilities.
        decision_function : The decision scores.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> explainer.predict([[5]]).round(2).tolist()
        [9.0]
        """
        return self._call_estimator_method("predict", X)

    @available_if(_make_has_method_check("predict_proba"))
    def predict_proba(self, X: Data) -> Array:
        """Call the fitted estimator's ``predict_proba``.

        See Also
        --------
        predict : The predicted classes.
        predict_log_proba : The logarithms of the probabilities.

        Examples
        --------
        >>> from sklearn.linear_model import LogisticRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4], [5]], [0, 0, 0, 1, 1, 1]
        >>> explainer = InfluenceExplainer(LogisticRegression()).fit(X, y)
        >>> explainer.predict_proba([[4]]).round(1).tolist()
        [[0.2, 0.8]]
        """
        return self._call_estimator_method("predict_proba", X)

    @available_if(_make_has_method_check("decision_function"))
    def decision_function(self, X: Data) -> Array:
        """Call the fitted estimator's ``decision_function``.

        See Also
        --------
        predict : The predicted classes.

        Examples
        --------
        >>> from sklearn.linear_model import LogisticRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4], [5]], [0, 0, 0, 1, 1, 1]
        >>> explainer = InfluenceExplainer(LogisticRegression()).fit(X, y)
        >>> explainer.decision_function([[1], [4]]).round(1).tolist()
        [-1.7, 1.7]
        """
        return self._call_estimator_method("decision_function", X)

    @available_if(_make_has_method_check("predict_log_proba"))
    def predict_log_proba(self, X: Data) -> Array:
        """Call the fitted estimator's ``predict_log_proba``.

        See Also
        --------
        predict_proba : The predicted class probabilities.

        Examples
        --------
        >>> from sklearn.linear_model import LogisticRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4], [5]], [0, 0, 0, 1, 1, 1]
        >>> explainer = InfluenceExplainer(LogisticRegression()).fit(X, y)
        >>> explainer.predict_log_proba([[4]]).round(1).tolist()
        [[-1.9, -0.2]]
        """
        return self._call_estimator_method("predict_log_proba", X)

    @property
    def classes_(self) -> Array:
        """The fitted classifier's classes."""
        return self.estimator_.classes_

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen in `fit`."""
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> Array:
        """The column names seen in `fit`."""
        return self.estimator_.feature_names_in_

    def __sklearn_tags__(self) -> Tags:
        wrapped_tags = deepcopy(get_tags(self.estimator))
        wrapped_tags.target_tags.required = True
        delegated_fields = (
            "estimator_type",
            "input_tags",
            "target_tags",
            "classifier_tags",
            "regressor_tags",
        )
        return replace(
            super().__sklearn_tags__(),
            **{name: getattr(wrapped_tags, name) for name in delegated_fields},
        )

    def _prepare_prediction_input(self, X: Data) -> Data:
        """Return X with sparse indices canonicalized, copied if a transformer could modify it."""
        check_is_fitted(self)
        has_pipeline = any(isinstance(layer, Pipeline) for layer in iter_wrappers(self.estimator_))
        return canonicalize_sparse(deepcopy(X) if has_pipeline else X)

    def _call_estimator_method(self, method_name: str, X: Data) -> Any:
        X = self._prepare_prediction_input(X)
        return getattr(self.estimator_, method_name)(X)
