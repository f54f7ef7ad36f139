"""Explainer methods that expose and evaluate the inverse-Hessian solver."""

from typing import Any

import numpy as np
from sklearn.utils import Bunch, check_array

from .._queries.inverse_hvp import compute_inverse_hvp, compute_s_test
from .._queries.verification import solver_check
from .._sklearn.fitting import compute_estimator_score
from .._sklearn.inputs import check_sample_weight, count_rows
from .._sklearn.pipeline.transformers import apply_transformers
from .._sklearn.wrappers import unwrap_estimator
from .._utils.typing import Array, Data, Estimator
from ..solvers import DivergenceError, LiSSA
from .backends.newton import NewtonBackend
from .estimator import BaseExplainer


class SolverMixin(BaseExplainer):
    def inverse_hvp(self, V: Data) -> Array:
        """Compute ``H⁻¹ v`` for each vector v in `V`, with the selected solver.

        ``H`` is the Hessian of the summed objective, with its penalty: n times Koh and
        Liang's. The solve is restricted to the subspace of free parameters.

        Parameters
        ----------
        V : array-like of shape (n_params,) or (n_vectors, n_params)
            Flat vectors: each output's coefficients, then its intercept.

        Returns
        -------
        ndarray of the same shape

        See Also
        --------
        s_test : The inverse Hessian times each test row's gradient.
        check : Measure the solver's error.

        References
        ----------
        Koh and Liang (2017), Understanding black-box predictions via influence functions.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> explainer.inverse_hvp([1.0, 0.0]).round(2).tolist()
        [0.1, -0.2]
        """
        state = self._get_state("inverse_hvp")
        V = check_array(V, ensure_2d=False, dtype=np.float64, input_name="V")
        param_shape = (
            len(state.optimum.theta),
            state.problem.n_features + state.problem.has_intercept,
        )
        if V.shape[-1] != np.prod(param_shape):
            raise ValueError(
                f"V has {V.shape[-1]} entries per vector, but the model has {np.prod(param_shape)} "
                "parameters: each output's coefficients, then its intercept if it has one."
            )
        return compute_inverse_hvp(state, V.reshape(-1, *param_shape)).reshape(V.shape)

    def s_test(self, X: Data, y: Data) -> Array:
        """Compute Koh and Liang's ``s_test``, ``H⁻¹ ∇loss``, with the selected solver.

        Parameters
        ----------
        X, y : array-like
            Test rows and their labels.

        Returns
        -------
        ndarray of shape (n_test, n_params)
            Flat, as in `inverse_hvp`.

        See Also
        --------
        inverse_hvp : The inverse Hessian times any vector.
        explain : The change in test loss if each training row is dropped.

        References
        ----------
        Koh and Liang (2017), Understanding black-box predictions via influence functions.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> explainer.s_test([[5]], [5]).round(2).tolist()  # the coefficient, then the intercept
        [[2.4, -3.2]]
        """
        state = self._get_state("s_test")
        evaluation_set = self._build_loss_functional(X, y).evaluation_set
        s_test = compute_s_test(state, evaluation_set)
        return s_test.reshape(evaluation_set.n_samples, -1)

    def check(self, X: Data, y: Data) -> Bunch:
        """Compare this solver's first-order influence with that of high-precision CG.

        Parameters
        ----------
        X, y : array-like
            Test rows and their labels.

        Returns
        -------
        Bunch
            ``relative_error`` of the influence matrix, ``rank_correlation`` (Spearman's,
            averaged over test rows) and the solves' relative ``residual``.

        See Also
        --------
        verify : Compare the estimates with exact refits.
        fidelity_score : Score a solver's accuracy in a grid search.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression(), solver="cg").fit(X, y)
        >>> bool(explainer.check([[5]], [5]).relative_error < 1e-6)
        True
        """
        state = self._get_state("check")
        evaluation_set = state.problem.build_evaluation_set(X, y)
        return solver_check.compare_solvers_with_reference(
            state, evaluation_set, [state.approximator.select_solver(evaluation_set.n_samples)]
        )[0]

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return the fitted estimator's ``score``, minus a penalty for LiSSA's error.

        Under LiSSA, the solver's relative error in excess of its ``tol`` is subtracted, and
        divergence gives ``-inf``. A plain grid search thus prefers settings that converge.

        Parameters
        ----------
        X, y : array-like
            Test rows and their labels.
        sample_weight : array-like of shape (n_test,), default=None
            Passed to the estimator's ``score``.

        Returns
        -------
        float

        See Also
        --------
        fidelity_score : Score a solver's accuracy in a grid search.
        check : Measure the solver's error.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> round(float(explainer.score(X, y)), 2)
        0.8
        """
        X_checked = self._prepare_prediction_input(X)
        encoding = self._get_backend().encoding
        if encoding.domain_loss is not None:
            encoding.encode_targets(y, count_rows(y))
        check_sample_weight(sample_weight, count_rows(y))
        estimator_score = compute_estimator_score(self.estimator_, X_checked, y, sample_weight)
        if (solver := self._get_lissa_solver()) is None:
            return estimator_score
        return estimator_score - max(0.0, 1 - fidelity_score(self, X, y) - solver.tol)

    def _call_estimator_method(self, method_name: str, X: Data) -> Any:
        # Scorers such as "roc_auc" bypass `score`, so divergence must be raised here too.
        if (solver := self._get_lissa_solver()) is not None:
            solver.check_divergence()
        return super()._call_estimator_method(method_name, X)

    def _get_lissa_solver(self) -> LiSSA | None:
        # Reading `solver_` would complete the lazy minimization, which predictions do not need.
        backend = self._get_backend()
        solver = backend.state.user_solver if isinstance(backend, NewtonBackend) else None
        return solver if isinstance(solver, LiSSA) else None


def fidelity_score(explainer: Estimator, X: Data, y: Data) -> float:
    """Score a solver against high-precision CG: a scorer for ``GridSearchCV``.

    Parameters
    ----------
    explainer : InfluenceExplainer
        A fitted explainer, or a ``Pipeline`` that ends in one.
    X, y : array-like
        Test rows and their labels.

    Returns
    -------
    float
        ``1 - explainer.check(X, y).relative_error``, or ``-inf`` if LiSSA diverges.

    See Also
    --------
    InfluenceExplainer.check : Measure the solver's error.
    LiSSA : A stochastic iterative solver.
    LiSSAErrorDisplay : Plot LiSSA's error by depth.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from skinfluence import InfluenceExplainer, fidelity_score
    >>> X, y = load_diabetes(return_X_y=True)
    >>> explainer = InfluenceExplainer(Ridge(), solver="lissa", random_state=0).fit(X, y)
    >>> fidelity_score(explainer, X[:5], y[:5]) > 0.99
    True
    """
    structure = unwrap_estimator(explainer)
    try:
        base_explainer = structure.base_estimators[0]
        result = base_explainer.check(apply_transformers(structure.transformers, X), y)
        return 1 - result.relative_error
    except DivergenceError:
        return -np.inf
