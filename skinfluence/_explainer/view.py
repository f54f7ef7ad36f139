"""The internal interface of an explainer that the audit, Displays and widget may use."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, cast

import numpy as np
from sklearn.base import clone
from sklearn.utils import get_tags

from .._audit.slices.columns import read_metadata
from .._cleaning.class_noise.prior import NoiseKind
from .._cleaning.detector import LabelIssueDetector
from .._queries.features.attribution import is_linear_in_features
from .._queries.verification.solver_check import compare_solvers_with_reference
from .._refits.losses import compute_losses
from .._refits.predictions import get_output_models
from .._sklearn.inputs import count_rows, take_rows
from .._sklearn.training_set import select_kernel_columns
from .._utils.indexing import RowGroups
from .._utils.tables import to_table_column
from .._utils.typing import Array, Data, Frame, IndexArray, Matrix
from .backends.base import LossQuery
from .backends.newton import NewtonBackend
from .estimator import BaseExplainer
from .influence import InfluenceMixin
from .random_groups import compute_group_p_values
from .removal_curve import RemovalCurve, compute_removal_curve

# Test rows, their labels, and their weights or None.
EvaluationData = tuple[Data, Data, Data]


class ExplainerView:
    """A read-only view of a fitted explainer."""

    def __init__(self, explainer: BaseExplainer) -> None:
        if not isinstance(explainer, BaseExplainer):
            raise TypeError(
                f"explainer must be a fitted InfluenceExplainer; got {type(explainer).__name__}."
            )
        self._explainer = explainer
        self._backend = explainer._get_backend()

    @property
    def n_train(self) -> int:
        return self._backend.n_samples

    @property
    def index(self) -> Any:
        """The training rows' pandas index, if they have one."""
        return self._backend.pandas_index

    @property
    def has_feature_attributions(self) -> bool:
        """Whether a row's effect is a sum over its features."""
        return is_linear_in_features(self._explainer._get_state("explain_features"))

    @property
    def final_estimator_inputs(self) -> Matrix:
        """The training rows as they were passed to the final estimator."""
        backend = self._backend
        if isinstance(backend, NewtonBackend):
            return backend.state.problem.X
        return get_output_models(backend.estimator, deepcopy(backend.X))[0].X

    @property
    def X(self) -> Data:
        """The training rows before any transformer."""
        return self._backend.X

    @property
    def y(self) -> Data:
        """The training labels as they were passed to `fit`."""
        return self._backend.y

    @property
    def labels(self) -> Any:
        """One label per training row, which is a tuple if there are several outputs."""
        return to_table_column(self._backend.targets.original_y)

    @property
    def is_classifier(self) -> bool:
        return self._backend.encoding.classes is not None

    def check_metadata(self, metadata: Data) -> None:
        """Raise ValueError unless `metadata` has one row for each training row."""
        read_metadata(metadata, self.n_train, self.n_train, self.index, set())

    def compute_mean_loss(self, X: Data, y: Data) -> float:
        """Compute the mean loss of test rows, from which changes are measured."""
        return self._backend.compute_mean_loss(LossQuery(X, y, is_mean=True))

    def compute_removal_loss_changes(self, X: Data, y: Data, row_indices: IndexArray) -> Array:
        """Compute the change in each test row's loss without `row_indices`, (n_test,)."""
        groups = RowGroups([row_indices])
        return self._backend.compute_group_loss_changes(LossQuery(X, y), groups)[:, 0]

    def compute_removal_p_value(
        self, X: Data, y: Data, row_indices: IndexArray, change: float, draw_count: int
    ) -> float:
        """Compute the p-value of that mean `change`, against random groups of the other rows."""
        other_rows = np.setdiff1d(np.arange(self.n_train), row_indices)
        arguments = LossQuery(X, y), RowGroups([row_indices]), np.array([change])
        return compute_group_p_values(self._backend, *arguments, draw_count, other_rows)[0]

    def compute_refit_losses(
        self, X: Data, y: Data, row_indices: IndexArray
    ) -> tuple[Array, Array]:
        """Refit without `row_indices`, and return the losses of those rows and of the test rows."""
        backend, encoding = self._backend, self._backend.encoding
        refit = backend.refit_without_rows(row_indices)
        inputs = [take_rows(backend.X, row_indices), deepcopy(X)]
        if get_tags(refit).input_tags.pairwise:
            kept_indices = np.setdiff1d(np.arange(self.n_train), row_indices)
            inputs = [select_kernel_columns(kernel, kept_indices) for kernel in inputs]
        return (
            compute_losses(refit, inputs[0], backend.targets.select_rows(row_indices), encoding),
            compute_losses(refit, inputs[1], encoding.encode_targets(y, count_rows(y)), encoding),
        )

    def explain_single_prediction(self, X: Data, k: int) -> tuple[Frame, str]:
        """Return the `top_influences` on one unlabelled row, and a name for what they change.

        That is a probability if the estimator has ``predict_proba``.
        """
        if count_rows(X) != 1:
            raise ValueError(
                "To explain a prediction, X must be one row, such as X.iloc[[0]]; got "
                f"length {count_rows(X)}. X.iloc[0] and X[0] drop the row axis."
            )
        has_proba = hasattr(self._backend.estimator, "predict_proba")
        table = cast(InfluenceMixin, self._explainer).top_influences(
            X, k=k, method="predict_proba" if has_proba else None
        )
        if "output_class" not in table:
            return table, "the prediction"
        noun = "probability" if has_proba else "score"
        return table, f"the {noun} of class {table['output_class'].iloc[0]}"

    def select_training_rows(self, data: Data, row_indices: IndexArray, param_name: str) -> Data:
        """Return the entries of `data` for `row_indices`, aligned on its pandas index if any.

        `param_name` is the name of `data` in error messages.
        """
        index = self.index
        if index is not None and hasattr(data, "iloc") and not data.index.equals(index):
            if not data.index.is_unique or not index.isin(data.index).all():
                raise ValueError(
                    f"{param_name}'s index does not match the training rows. Pass a list or "
                    "an array in training order."
                )
            return data.loc[index[row_indices]]
        if (row_count := count_rows(data)) != self.n_train:
            raise ValueError(
                f"{param_name} has {row_count} entries, but there are {self.n_train} training rows."
            )
        return take_rows(data, row_indices)

    def build_issue_detector(self, noise: NoiseKind) -> LabelIssueDetector:
        """Build the detector that `label_issues` uses, before any label is reviewed."""
        return self._backend.build_issue_detector(noise)

    def compute_removal_curve(
        self,
        ranking_data: EvaluationData,
        evaluation_data: EvaluationData,
        max_fraction: float,
        n_steps: int,
        n_random: int,
        rng: np.random.RandomState,
    ) -> RemovalCurve:
        queries = (
            LossQuery(*ranking_data, is_mean=True),
            LossQuery(*evaluation_data, is_mean=True),
        )
        return compute_removal_curve(self._backend, *queries, max_fraction, n_steps, n_random, rng)

    def compute_lissa_errors_by_depth(self, X: Data, y: Data, depths: Sequence[int]) -> Array:
        """Compute the relative error of the explainer's LiSSA at each of `depths`."""
        state = self._explainer._get_state()
        optimum = state.optimum
        solvers = [clone(state.solver).set_params(depth=depth) for depth in depths]
        for solver in solvers:
            solver.check_params()
            solver.fit(optimum.hessian, optimum.inverse, state.executor, state.seed)
        results = compare_solvers_with_reference(
            state, state.problem.build_evaluation_set(X, y), solvers
        )
        return np.array([result.relative_error for result in results])
