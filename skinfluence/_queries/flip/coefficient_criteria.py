"""Flip criteria for a coefficient's sign and statistical significance."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from ..._analysis.explainer_state import ExplainerState
from ..._optimize.iterate import Iterate
from ..._sklearn.problem.fitted_problem import FittedProblem
from ..._sklearn.wrappers import get_output_feature_names
from ..._transformers.pipeline_fitter import EstimatorRefit
from ..._utils.typing import Array, IndexArray
from ..parameters import compute_unbounded_param_mask
from .criteria import FlipCriterion, LinearThresholdCriterion
from .sandwich import SandwichEstimator

# The two-sided 5% critical value of the normal distribution, as used with robust standard errors.
_CRITICAL_Z_VALUE = float(ndtri(0.975))


class _SignedCoefficient(NamedTuple):
    """One coefficient times `sign`. If the features change, it is located by feature name."""

    feature_index: int
    feature_names: list[str]
    sign: float

    def build_contrast_vector(self, problem: FittedProblem) -> Array:
        """Return the B, (1, 1, p), for which the signed coefficient is ``B · θ``."""
        unit_vector = np.eye(1, problem.n_features + problem.has_intercept, self.feature_index)
        return self.sign * problem.to_objective_coordinates(unit_vector)[None]

    def build_contrast_after_refit(self, refit: EstimatorRefit) -> Array | None:
        """Return B in the columns of `refit`; None if the feature cannot be located."""
        output_names = get_output_feature_names(refit.predictor.transformers)
        names = self.feature_names if output_names is None else list(output_names)
        name = self.feature_names[self.feature_index]
        if names == self.feature_names and refit.problem.n_features == len(names):
            return self.build_contrast_vector(refit.problem)
        if output_names is None or names.count(name) != 1:
            return None
        return self._replace(feature_index=names.index(name)).build_contrast_vector(refit.problem)


@dataclass(frozen=True, eq=False)
class _CoefficientSignCriterion(LinearThresholdCriterion):
    coefficient: _SignedCoefficient

    def with_refitted_features(self, refit: EstimatorRefit) -> FlipCriterion | None:
        B = self.coefficient.build_contrast_after_refit(refit)
        return None if B is None else replace(self, B=B)


@dataclass(frozen=True, eq=False)
class _SignificanceCriterion:
    """The condition that the t statistic of ``B · θ`` is above `threshold`.

    The margin is ``B · θ − threshold × standard_error``, with the sandwich standard error.
    """

    B: Array
    coefficient: _SignedCoefficient
    cluster_ids: IndexArray
    threshold: float
    # True if the coefficient is initially not significant, so significance of either sign flips it.
    is_two_sided: bool = False
    is_data_dependent: ClassVar[bool] = True

    def with_refitted_features(self, refit: EstimatorRefit) -> Self | None:
        B = self.coefficient.build_contrast_after_refit(refit)
        return (
            None
            if B is None
            else replace(self, B=B, cluster_ids=self.cluster_ids[refit.kept_indices])
        )

    def compute_margin(self, iterate: Iterate) -> float:
        estimate, sandwich = self._compute_coefficient_and_sandwich(iterate)
        return estimate - self.threshold * sandwich.standard_error

    def compute_margin_gradient(self, iterate: Iterate) -> tuple[Array, Array]:
        _, sandwich = self._compute_coefficient_and_sandwich(iterate)
        theta_gradient, row_derivatives = sandwich.compute_standard_error_gradient()
        return self.B - self.threshold * theta_gradient, -self.threshold * row_derivatives

    def is_flipped(self, iterate: Iterate) -> bool:
        estimate, sandwich = self._compute_coefficient_and_sandwich(iterate)
        if self.threshold and sandwich.n_clusters < 2:
            return False
        t = estimate / sandwich.standard_error
        if self.is_two_sided:
            return abs(t) > _CRITICAL_Z_VALUE
        # Significance with the opposite sign does not count as a loss of significance.
        return abs(t) < self.threshold if self.threshold > 0 else t < self.threshold

    def _compute_coefficient_and_sandwich(
        self, iterate: Iterate
    ) -> tuple[float, SandwichEstimator]:
        estimate = float(np.vdot(self.B, iterate.theta))
        return estimate, SandwichEstimator(iterate, self.B, self.cluster_ids)


class _TStatisticCriterion(_SignificanceCriterion):
    """The same condition, with the margin ``B · θ / standard_error − threshold``.

    This margin also favours rows whose removal increases the standard error. Those often have high
    leverage and mask each other (Kuschnig, Zens and Crespo Cuaresma, 2021).
    """

    def compute_margin(self, iterate: Iterate) -> float:
        estimate, sandwich = self._compute_coefficient_and_sandwich(iterate)
        return estimate / sandwich.standard_error - self.threshold

    def compute_margin_gradient(self, iterate: Iterate) -> tuple[Array, Array]:
        estimate, sandwich = self._compute_coefficient_and_sandwich(iterate)
        standard_error = sandwich.standard_error
        t = estimate / standard_error
        theta_gradient, row_derivatives = sandwich.compute_standard_error_gradient()
        return (self.B - t * theta_gradient) / standard_error, -t * row_derivatives / standard_error


def build_coefficient_flip_criteria(
    state: ExplainerState, coef: object, flip_kind: str
) -> list[FlipCriterion]:
    """Build the criteria for flipping the coefficient `coef`, in the order to search them.

    `flip_kind` is "sign", "significance" (lose it or gain it) or "reversal" (become significant
    with the opposite sign). The last two need an unpenalised likelihood. Standard errors are
    clustered by the explainer's groups, if it has any.
    """
    problem = state.problem
    optimum = state.optimum
    coefficient = _build_signed_coefficient(state, coef)
    B = coefficient.build_contrast_vector(problem)
    has_standard_errors = optimum.objective.is_unpenalized and optimum.objective.loss.is_likelihood
    groups = state.groups
    cluster_ids = (
        np.arange(state.n_samples) if groups is None else groups.to_group_ids(state.n_samples)
    )
    if flip_kind == "sign":
        t_criteria: list[FlipCriterion] = (
            [_TStatisticCriterion(B, coefficient, cluster_ids, 0.0)] if has_standard_errors else []
        )
        return [_CoefficientSignCriterion(B, 0.0, coefficient), *t_criteria]
    if not has_standard_errors:
        estimator_name = type(problem.structure.base_estimators[0]).__name__
        raise ValueError(
            f"change={flip_kind!r} is defined only for models without a penalty, and this "
            f"{estimator_name} has one. Use change='sign', or fit with C=np.inf, alpha=0 or "
            "LinearRegression."
        )
    if len(np.unique(cluster_ids[optimum.objective.weights.nonzero_mask])) < 2:
        raise ValueError(
            "Clustered standard errors need at least two groups with nonzero weight; got one. "
            "Pass more groups to fit, or groups=None."
        )
    if flip_kind == "reversal":
        return [
            criterion_class(B, coefficient, cluster_ids, -_CRITICAL_Z_VALUE)
            for criterion_class in (_SignificanceCriterion, _TStatisticCriterion)
        ]
    criterion = _SignificanceCriterion(B, coefficient, cluster_ids, _CRITICAL_Z_VALUE)
    if criterion.compute_margin(optimum.iterate) > 0:
        return [criterion]
    both_signs = coefficient._replace(sign=-coefficient.sign), coefficient
    return [
        _SignificanceCriterion(
            signed_coefficient.build_contrast_vector(problem),
            signed_coefficient,
            cluster_ids,
            -_CRITICAL_Z_VALUE,
            True,
        )
        for signed_coefficient in both_signs
    ]


def _build_signed_coefficient(state: ExplainerState, coef: object) -> _SignedCoefficient:
    """Locate `coef`, and choose the sign that makes it positive at the optimum."""
    problem = state.problem
    optimum = state.optimum
    if len(optimum.theta) > 1 or problem.has_kernel:
        estimator_name = type(problem.structure.base_estimators[0]).__name__
        raise ValueError(
            f"coef={coef!r} needs a model with one coefficient per feature, but this "
            f"{estimator_name} has several outputs or a kernel. Fit a linear model to one output "
            "or two classes."
        )
    names = problem.structure.get_feature_names(problem.n_features).tolist()
    j = _find_coefficient_index(coef, names)
    if compute_unbounded_param_mask(state, optimum)[0, j]:
        raise ValueError(
            f"The coefficient of {names[j]!r} is unbounded: the training data is quasi-separated "
            "and the estimator has no penalty. Set a finite C or a positive alpha."
        )
    sign = np.sign(
        np.vdot(_SignedCoefficient(j, names, 1).build_contrast_vector(problem), optimum.theta)
    )
    if not sign:
        raise ValueError(f"The coefficient of {names[j]!r} is zero, so it has no sign to change.")
    return _SignedCoefficient(j, names, sign)


def _find_coefficient_index(coef: object, feature_names: list[str]) -> int:
    """Return the index of `coef`: an index, a feature name, or a name without its prefix."""
    if (
        isinstance(coef, Integral)
        and not isinstance(coef, bool)
        and 0 <= int(coef) < len(feature_names)
    ):
        return int(coef)
    if isinstance(coef, str):
        exact_matches = [j for j, name in enumerate(feature_names) if name == coef]
        # A ColumnTransformer prefixes each column's name with its transformer's name.
        prefixed_matches = [j for j, name in enumerate(feature_names) if name.endswith(f"__{coef}")]
        for matches in (exact_matches, prefixed_matches):
            if len(matches) == 1:
                return matches[0]
    names_text = ", ".join(map(repr, feature_names[:20])) + (
        ", ..." if len(feature_names) > 20 else ""
    )
    raise ValueError(
        f"coef={coef!r} is not one coefficient of the model. Pass an index from 0 to "
        f"{len(feature_names) - 1}, or one of the feature names: {names_text}."
    )
