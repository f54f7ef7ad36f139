"""The explainer as a scikit-learn estimator: its parameters and `fit`."""

import threading
from copy import deepcopy
from typing import Any, Literal, Self

from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .._analysis.explainer_state import ExplainerState
from .._analysis.functionals import LossFunctional
from .._influence.result import InfluenceResult
from .._refits.support import check_estimator_refittable
from .._sklearn.delegation import DelegatingMetaEstimator
from .._sklearn.inputs import (
    check_labels_not_ragged,
    check_sample_weight,
    check_targets,
    count_rows,
)
from .._sklearn.wrappers import check_estimator_supported
from .._utils.arrays import canonicalize_sparse
from .._utils.indexing import (
    RowGroups,
    check_group_labels,
    check_groups,
    check_row_indices,
    get_pandas_index,
)
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array, Data, Estimator, IndexArray
from ..solvers import BaseSolver
from ..solvers._registry import resolve_solver
from .backends.base import Backend, FitArguments, LossQuery
from .backends.newton import NewtonBackend
from .backends.refit import RefitBackend

# What to use under method="refit" instead of each call that needs derivatives of an objective.
_REFIT_ALTERNATIVES = {
    "explain_features": "pass modified copies of the rows to explain_additions",
    "smallest_flip": "pass the rows from top_influences to refit_without",
    "diagnostics": "use self_influence, loo_predict or explain_params",
    "label_issues(influence=True)": "use influence=False, self_influence and loo_predict",
    "check": "use verify",
    "inverse_hvp": "use explain_params",
    "s_test": "use explain",
}


class _ThreadLocalErrorEstimate(threading.local):
    """Thread-local storage for the value of `error_`."""

    # None until this thread has a result that covers every row.
    error: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy takes the copying thread's value.
        return _ThreadLocalErrorEstimate, (), {"error": self.error}


def build_loss_query(X: Data, y: Data, reduce: object, sample_weight: Data) -> LossQuery:
    """Validate `reduce` and whether it allows `sample_weight`."""
    if reduce not in (None, "mean"):
        raise ValueError(f"reduce must be None or 'mean'; got {reduce!r}.")
    if reduce is None and sample_weight is not None:
        raise ValueError(
            "sample_weight weights the mean over the test rows, so it needs reduce='mean'; "
            "got reduce=None."
        )
    return LossQuery(X, y, sample_weight, reduce == "mean")


class BaseExplainer(DelegatingMetaEstimator):
    def __init__(
        self,
        estimator: Estimator,
        *,
        solver: str | BaseSolver = "auto",
        method: Literal["auto", "first_order", "newton", "refit"] = "auto",
        copy_X: bool = True,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.solver = solver
        self.method = method
        self.copy_X = copy_X
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Data, y: Data, sample_weight: Data = None, groups: Data = None) -> Self:
        """Fit a copy of the estimator, unless it is frozen, and prepare to explain it.

        Parameters
        ----------
        X : array-like, frame or sparse matrix
            Training rows, in any form that the estimator takes.
        y : array-like of shape (n_train,) or (n_train, n_outputs)
            Training labels or targets.
        sample_weight : array-like of shape (n_train,), default=None
            Weights for the final model.
        groups : array-like of shape (n_train,), default=None
            One label per row, such as its customer, in the order of X. They are passed to a
            search's splitter. `loo_predict` and `label_issues` then leave out a row's whole
            group, and `smallest_flip` clusters its standard errors.

        Returns
        -------
        self

        See Also
        --------
        explain : The change in test loss if each training row is dropped.
        label_issues : Rank the training rows by the probability of a wrong label.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> explainer.method_
        'newton'
        >>> explainer.estimator_.coef_.round(2).tolist()
        [2.0]
        """
        solver = resolve_solver(self.solver)
        method = self._resolve_method(solver)
        if method == "refit":
            check_estimator_refittable(self.estimator, sample_weight is not None)
        else:
            check_estimator_supported(self.estimator)
        if y is None:
            check_targets(y, 0, None)
        check_labels_not_ragged(y)
        n_samples = count_rows(y)
        pandas_index = get_pandas_index(X, y)
        arguments = FitArguments(
            X=canonicalize_sparse(X),
            y=deepcopy(y),
            sample_weight=check_sample_weight(sample_weight, n_samples),
            groups=check_group_labels(groups, n_samples, pandas_index),
            pandas_index=pandas_index,
            executor=ParallelExecutor(self.n_jobs, self.verbose),
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
            copy_X=self.copy_X,
        )
        self._backend: Backend = (
            RefitBackend(self.estimator, arguments)
            if method == "refit"
            else NewtonBackend.fit(self.estimator, arguments, solver, method)
        )
        self.estimator_ = self._backend.estimator
        self.method_ = method
        self._latest_estimate = _ThreadLocalErrorEstimate()
        return self

    @property
    def solver_(self) -> BaseSolver | None:
        """The fitted solver: that of `solver` or the choice of "auto"; None under "refit"."""
        backend = self._get_backend()
        return backend.state.solver if isinstance(backend, NewtonBackend) else None

    @property
    def error_(self) -> float:
        """The estimated relative error of this thread's latest result that covered every row."""
        backend = self._get_backend()
        error = self._latest_estimate.error
        return backend.initial_error if error is None else error

    @property
    def fixed_steps_(self) -> dict[str, str]:
        """The name of each transformer or hyperparameter that is held fixed, with the reason."""
        return self._get_backend().get_held_fixed_reasons()

    @property
    def feature_names_(self) -> Array:
        """The names of the final model's inputs."""
        return self._get_backend().get_feature_names()

    def set_params(self, **params: Any) -> Self:
        """Set parameters; those of a solver object are named like ``solver__depth``."""
        solver_param_name = next((name for name in params if name.startswith("solver__")), None)
        if solver_param_name and isinstance(params.get("solver", self.solver), str):
            raise ValueError(
                f"Setting {solver_param_name} needs a solver object, such as solver=LiSSA()."
            )
        return super().set_params(**params)

    def _resolve_method(self, solver: BaseSolver | None) -> str:
        if self.method not in ("auto", "first_order", "newton", "refit"):
            raise ValueError(
                f"method must be 'auto', 'first_order', 'newton' or 'refit'; got {self.method!r}."
            )
        if self.method == "refit" and solver is not None:
            raise ValueError(
                f"method='refit' inverts no Hessian, so solver must be 'auto'; got {self.solver!r}."
            )
        if self.method != "auto":
            return self.method
        return "newton" if solver is None or solver.needs_factor else "first_order"

    def _get_backend(self) -> Backend:
        check_is_fitted(
            self,
            msg="This %(name)s is not fitted yet. Call fit with the training data; to keep a "
            "model that is fitted already, wrap it in FrozenEstimator.",
        )
        return self._backend

    def _get_newton_backend(self, call_name: str | None = None) -> NewtonBackend:
        """Return the backend; raise ValueError if it lacks the derivatives that a call needs."""
        backend = self._get_backend()
        if isinstance(backend, NewtonBackend):
            return backend
        alternative = _REFIT_ALTERNATIVES.get(call_name or "", "use explain")
        raise ValueError(
            f"{call_name or 'This call'} needs the derivatives of a linear model's objective, "
            f"which method='refit' does not compute. Instead, {alternative}; or explain a "
            "supported linear model with method='auto'."
        )

    def _get_state(self, call_name: str | None = None) -> ExplainerState:
        return self._get_newton_backend(call_name).state

    @property
    def _state(self) -> ExplainerState:
        """The state of a linear model's explainer; absent under "refit"."""
        if not isinstance(self._backend, NewtonBackend):
            raise AttributeError("_state")
        return self._backend.state

    def _record_error_and_get_values(self, result: InfluenceResult) -> Array:
        """Return the values of a `result` that covers every row; store its error as `error_`."""
        self._latest_estimate.error = result.relative_error
        return result.values

    def _validate_row_indices(self, rows: Data, param_name: str = "rows") -> IndexArray:
        backend = self._get_backend()
        return check_row_indices(rows, backend.n_samples, backend.pandas_index, param_name)

    def _validate_groups(self, groups: Any) -> RowGroups:
        backend = self._get_backend()
        return check_groups(groups, backend.n_samples, backend.pandas_index)

    def _build_loss_functional(
        self, X: Data, y: Data, sample_weight: Data = None
    ) -> LossFunctional:
        return self._get_newton_backend().build_loss_functional(LossQuery(X, y, sample_weight))
