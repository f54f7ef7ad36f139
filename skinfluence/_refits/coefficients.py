"""The coefficients of any fitted estimator that has ``coef_``, as a `Statistic`."""

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.frozen import FrozenEstimator

from .._sklearn.pipeline.leaf_encoders import iter_leaf_encoder_usages
from .._sklearn.wrappers import get_output_feature_names, unwrap_estimator
from .._utils.arrays import to_dense
from .._utils.typing import Array, Estimator
from .edits import Edit
from .seeds import iter_named_components
from .statistics import Evaluation, Statistic

_FREEZE_SUGGESTION = "Fit the transformer first and wrap it in FrozenEstimator"


class CoefficientStatistic(Statistic):
    """The final model's ``coef_`` followed by its ``intercept_``, flattened."""

    def __init__(self, baseline: Estimator) -> None:
        self.coef, self.intercept, self.feature_names = _read_coefficients(baseline)
        self.baseline_values = np.r_[self.coef.ravel(), self.intercept.ravel()]
        for transformer in unwrap_estimator(baseline).transformers:
            _check_columns_keep_meaning(transformer)

    def evaluate(self, model: Estimator, edit: Edit) -> Evaluation:
        coef, intercept, feature_names = _read_coefficients(model)
        if coef.shape == self.coef.shape and np.array_equal(feature_names, self.feature_names):
            return Evaluation(np.r_[coef.ravel(), intercept.ravel()])
        return Evaluation(
            np.full(len(self.baseline_values), np.nan),
            f"its model has other input columns. {_FREEZE_SUGGESTION}",
        )

    def split_coef_intercept(self, values: Array) -> tuple[Array, Array]:
        """Split `values`, (p, m), into stacks shaped like ``coef_`` and ``intercept_``."""
        coef, intercept = np.split(values.T, [self.coef.size], axis=1)
        m = values.shape[1]
        return coef.reshape(m, *self.coef.shape), intercept.reshape(m, *self.intercept.shape)


def _read_coefficients(estimator: Estimator) -> tuple[Array, Array, Array]:
    """Return the coefficients, the intercept and the names of the columns, if they are known."""
    structure = unwrap_estimator(estimator)
    models = structure.base_estimators
    if not all(hasattr(model, "coef_") for model in models):
        raise ValueError(
            f"explain_params needs a model with coef_, which this {type(models[0]).__name__} "
            "lacks. Use explain_prediction, or compare the result of refit_without with estimator_."
        )
    coefs = [np.asarray(to_dense(model.coef_), np.float64) for model in models]
    intercepts = [np.asarray(getattr(model, "intercept_", 0.0), np.float64) for model in models]
    names = np.asarray(get_output_feature_names(structure.transformers), object)
    if structure.per_output_wrapper is None:
        return coefs[0], intercepts[0], names
    return np.vstack(coefs), np.hstack(intercepts), names


def _check_columns_keep_meaning(transformer: Estimator) -> None:
    """Reject a transformer whose columns keep their names in a refit, but not their meaning."""
    has_refitted_trees = any(not usage.is_frozen for usage in iter_leaf_encoder_usages(transformer))
    for _, component in iter_named_components(transformer):
        if isinstance(component, FrozenEstimator):
            continue
        if has_refitted_trees or isinstance(component, ClassNamePrefixFeaturesOutMixin):
            raise ValueError(
                f"A refit changes the meaning of the columns of {type(component).__name__}, so "
                f"coefficients cannot be compared. {_FREEZE_SUGGESTION}."
            )
