"""Errors that depend on the class or the input, fitted to the reviewed labels.

A multinomial regression starts from the probabilities q before the review. For a row with the
label l, the features Φ and the score s, the logit of the true class k is

    log q_k + c log p_k + v_lk + Φ · w_k + [k = l] (a − b logit s + Φ · z)

where p is the model's leave-one-out prediction. So a and b recalibrate the scores, and c changes
the weight of p. v models which classes are confused, and w and z in which regions that happens.
Every effect has a normal prior. Choosing the rows by their scores does not bias this likelihood.
"""

import numpy as np
from scipy import sparse
from scipy.optimize import minimize

from ..._utils.blas import limit_scipy_threads
from ..._utils.typing import Array, IndexArray
from ..posterior import LabelPosterior, NoiseHypothesis, compress_tails, compute_logsumexp
from ..review.model_averaging import compute_reviewed_label_likelihoods
from .kernel import KernelFeatures, RBFKernel

# The priors were chosen on the development sets of benchmarks/real_errors.py, for test accuracy
# relative to replacing only the reviewed labels. First the standard deviations of a, b, c and each
# v.
_INTERCEPT_SD = 1.0
_SLOPE_SD = 0.7
_MODEL_LOG_PROBA_COEF_SD = 0.4
_CLASS_PAIR_SD = 0.8
# Those of Φ · w_k through the kernels of the inputs and of the predictions, and of z relative to w.
_INPUT_KERNEL_SD = 2.8
_PREDICTION_KERNEL_SD = 1.0
_RELATIVE_ERROR_RATE_SD = 0.75
# The means of b and c after a long review; all other means are zero. Before a review the log-odds
# are flat, since the error rate is unknown. Within one data set they are steeper.
_SLOPE_MEAN = 0.5
_MODEL_LOG_PROBA_COEF_MEAN = 0.4
# The prior variances are multiplied by m / (m + this) for m reviewed rows, so that one mistake
# in a short review cannot overturn the other labels.
_HALF_VARIANCE_REVIEW_COUNT = 5
# A further factor on them is chosen by its evidence, among these with their prior probabilities.
# The larger one suits a labelling rule, whose errors are certain where it applies.
_VARIANCE_FACTORS = {1.0: 0.95, 6.0: 0.05}
# The diagonal overstates the log determinant of correlated effects (Hadamard's inequality). This
# factor on it is a heuristic, chosen with the priors.
_LOG_DETERMINANT_FACTOR = 0.7


def fit_systematic_noise(
    prior: LabelPosterior,
    row_indices: IndexArray,
    is_true: Array,
    prediction_kernel: RBFKernel,
    input_kernel: RBFKernel | None,
    annotator_shifts: Array | float = 0.0,
) -> NoiseHypothesis:
    """Fit the regression to the reviewed `row_indices`, for each of `_VARIANCE_FACTORS`.

    `is_true`, (E, m), is the mask of their true entries. The fit with the highest evidence is
    returned. The evidence is Laplace's approximation, with the diagonal of the Hessian.

    `annotator_shifts`, (m,), are known terms in the reviewed rows' log-odds of being wrong. They
    are offsets in the fit, and are not part of the result. Without them, a review of the worst
    annotators' rows would overstate the error rate of all others.
    """
    kernels = [(_PREDICTION_KERNEL_SD, prediction_kernel), (_INPUT_KERNEL_SD, input_kernel)]
    scaled_kernels = [(sd, kernel) for sd, kernel in kernels if kernel is not None]
    regression = _SystematicNoiseRegression(
        prior, row_indices, is_true, KernelFeatures(scaled_kernels, row_indices), annotator_shifts
    )
    review_factor = len(row_indices) / (len(row_indices) + _HALF_VARIANCE_REVIEW_COUNT)
    fits = []
    for variance_factor, factor_proba in _VARIANCE_FACTORS.items():
        log_evidence, coefficients = regression.fit(review_factor * variance_factor)
        fits.append((log_evidence + np.log(factor_proba), coefficients))
    log_evidence, coefficients = max(fits, key=lambda fit: fit[0])
    return NoiseHypothesis(regression.predict_log_proba(coefficients), log_evidence)


class _SystematicNoiseRegression:
    """The regression of the module docstring.

    Its coefficients are one vector: a, b, c, v, then (w, z) flattened, each divided by its prior
    standard deviation. Only the classes, and the pairs of classes, among the reviewed rows' entries
    get a coefficient.
    """

    def __init__(
        self,
        prior: LabelPosterior,
        row_indices: IndexArray,
        is_true: Array,
        features: KernelFeatures,
        annotator_shifts: Array | float = 0.0,
    ) -> None:
        self.prior = prior
        self.features = features
        self.log_entry_weights = np.log(compute_reviewed_label_likelihoods(is_true))
        self.log_odds = compress_tails(prior.log_odds)
        mean_factor = 1 - 1 / np.sqrt(len(row_indices))
        self.offset = (
            compress_tails(prior.log_proba)
            + mean_factor * _MODEL_LOG_PROBA_COEF_MEAN * prior.model_log_proba
        )
        self.offset[0] -= mean_factor * _SLOPE_MEAN * self.log_odds
        self.reviewed_offset = self.offset[:, row_indices]
        self.reviewed_offset[0] -= annotator_shifts

        self.class_pair_ids = prior.classes[0] * prior.n_classes + prior.classes
        self.observed_pair_ids, pair_indices = np.unique(
            self.class_pair_ids[:, row_indices], return_inverse=True
        )
        self.observed_classes, class_indices = np.unique(
            prior.classes[:, row_indices], return_inverse=True
        )
        is_label = np.zeros(is_true.shape)
        is_label[0] = 1
        shared_columns = [
            _INTERCEPT_SD * is_label,
            -_SLOPE_SD * is_label * self.log_odds[row_indices],
            _MODEL_LOG_PROBA_COEF_SD * prior.model_log_proba[:, row_indices],
        ]
        # The design of a, b, c and v, with one row for each entry of each reviewed row.
        blocks = [
            np.column_stack([column.ravel() for column in shared_columns]),
            _CLASS_PAIR_SD
            * sparse.eye_array(len(self.observed_pair_ids), format="csr")[pair_indices.ravel()],
        ]
        self.design = sparse.hstack(blocks, "csr")

        # The weights (w, z) have one column per observed class, then one for z.
        self.Phi = features.transform(row_indices)
        self.class_indices = class_indices.reshape(is_true.shape)
        self.weight_shape = self.Phi.shape[1], len(self.observed_classes) + 1

    def fit(self, prior_variance: float) -> tuple[float, Array]:
        """Return the log evidence, and the coefficients at the posterior mode."""
        initial_coefficients = np.zeros(self.design.shape[1] + np.prod(self.weight_shape))
        with limit_scipy_threads():
            result = minimize(
                self.compute_loss_and_gradient,
                initial_coefficients,
                (prior_variance,),
                "L-BFGS-B",
                jac=True,
            )
        log_determinant = self.estimate_hessian_log_determinant(result.x, prior_variance)
        return -result.fun - _LOG_DETERMINANT_FACTOR * log_determinant / 2, result.x

    def compute_loss_and_gradient(
        self, coefficients: Array, prior_variance: float
    ) -> tuple[float, Array]:
        """Return the negative log posterior and its gradient."""
        log_proba = self._predict_reviewed_log_proba(coefficients)
        log_likelihoods = compute_logsumexp(log_proba + self.log_entry_weights)
        residuals = np.exp(log_proba) - np.exp(log_proba + self.log_entry_weights - log_likelihoods)
        output_values = self._scatter_to_outputs(residuals, _RELATIVE_ERROR_RATE_SD)
        gradient = np.append(residuals.ravel() @ self.design, self.Phi.T @ output_values)
        penalty_gradient = coefficients / prior_variance
        return (
            coefficients @ penalty_gradient / 2 - log_likelihoods.sum(),
            penalty_gradient + gradient,
        )

    def estimate_hessian_log_determinant(self, coefficients: Array, prior_variance: float) -> float:
        """Approximate the log determinant of the loss's Hessian from its diagonal h.

        A softmax of E entries has E − 1 degrees of freedom. So with ``f = 1 − 1/E``, the
        approximation is ``Σ f log(1 + h/f)``, which is exact for orthogonal, balanced classes.
        """
        proba = np.exp(self._predict_reviewed_log_proba(coefficients))
        variances = proba * (1 - proba)
        output_values = self._scatter_to_outputs(variances, _RELATIVE_ERROR_RATE_SD**2)
        diagonal = np.append(variances.ravel() @ self.design**2, self.Phi.T**2 @ output_values)
        fraction = 1 - 1 / len(proba)
        return float(fraction * np.log1p(prior_variance * diagonal / fraction).sum())

    def predict_log_proba(self, coefficients: Array) -> Array:
        """Compute the log probability of every row's entries, (E, n).

        The logits are those of the module docstring. Unobserved classes and pairs have zero effect.
        """
        prior = self.prior
        split_indices = np.cumsum([1, 1, 1, len(self.observed_pair_ids)])
        intercept, slope, model_coef, pair_coefs, weights = np.split(coefficients, split_indices)
        pair_effects = np.zeros(prior.n_classes**2)
        pair_effects[self.observed_pair_ids] = _CLASS_PAIR_SD * pair_coefs
        logits = self.offset + _MODEL_LOG_PROBA_COEF_SD * model_coef * prior.model_log_proba
        logits += pair_effects.take(self.class_pair_ids)
        logits[0] += _INTERCEPT_SD * intercept - _SLOPE_SD * slope * self.log_odds
        all_weights = np.zeros((self.weight_shape[0], prior.n_classes + 1))
        all_weights[:, [*self.observed_classes, -1]] = weights.reshape(self.weight_shape)
        z_outputs = np.full(logits.shape[1], prior.n_classes)
        values = self.features.predict(all_weights, np.vstack([prior.classes, z_outputs]))
        logits += values[:-1]
        logits[0] += _RELATIVE_ERROR_RATE_SD * values[-1]
        return logits - compute_logsumexp(logits)

    def _predict_reviewed_log_proba(self, coefficients: Array) -> Array:
        """Return the log probabilities of the reviewed rows' entries, (E, m)."""
        linear_coefs, weights = np.split(coefficients, [self.design.shape[1]])
        values = (self.Phi @ weights.reshape(self.weight_shape)).T
        logits = self.reviewed_offset + np.take_along_axis(values, self.class_indices, axis=0)
        logits += (self.design @ linear_coefs).reshape(logits.shape)
        logits[0] += _RELATIVE_ERROR_RATE_SD * values[-1]
        return logits - compute_logsumexp(logits)

    def _scatter_to_outputs(self, entry_values: Array, z_factor: float) -> Array:
        """Scatter `entry_values`, (E, m), to the columns of (w, z), (m, observed classes + 1)."""
        output_values = np.zeros((self.weight_shape[1], len(self.Phi)))
        np.put_along_axis(output_values, self.class_indices, entry_values, axis=0)
        output_values[-1] = z_factor * entry_values[0]
        return output_values.T
