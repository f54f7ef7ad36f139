"""The explainer's method that describes harmful training rows by conditions."""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from numbers import Integral

import numpy as np
from sklearn.utils import check_scalar

from .._audit.slices import columns
from .._audit.slices.finder import MIN_VALIDATION_ROWS, HarmfulSlice, find_slices
from .._audit.slices.state import SliceProblem
from .._refits.predictions import predict_table
from .._sklearn.inputs import count_rows
from .._sklearn.target_encoding import EncodedTargets
from .._utils import tables
from .._utils.indexing import RowGroups
from .._utils.typing import Array, Data, Frame, IndexArray
from .backends.base import Backend, LossQuery
from .estimator import BaseExplainer


class AuditMixin(BaseExplainer):
    def find_harmful_slices(
        self, X: Data, y: Data, *, metadata: Data = None, max_slices: int = 5
    ) -> Frame:
        """Find readable conditions whose training rows raise the loss on trusted rows.

        A third of the validation rows guide a search over the training columns, words, `metadata`
        and the label. A slice is reported only if an exact refit without it lowers the loss of the
        other rows, and tests of its predictions and of the slice's labels pass at a family-wise
        level of 5%. Five slices take at most 50 refits, under any `method`.

        Parameters
        ----------
        X, y : array-like
            At least 40 validation rows with trusted labels, none of them a training row.
        metadata : frame, Series, array-like or dict of columns, default=None
            Columns that the model does not see, such as the source, with one row per training
            row. A pandas object is aligned on its index.
        max_slices : int, default=5
            The largest number of slices to report.

        Returns
        -------
        DataFrame
            One row per slice, in the order found; empty if none is confirmed. Columns:
            ``condition``, ``size``, ``change_if_removed`` (in the mean loss of all validation
            rows, by an exact refit without that slice alone), ``p_value`` (adjusted for the
            earlier tests) and ``rows`` (the positions that meet the condition).

        See Also
        --------
        top_groups : The effect of groups that are known in advance.
        refit_without : The estimator fitted without a slice's ``rows``.

        Examples
        --------
        >>> import numpy as np
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(600, 2))
        >>> y = X.sum(axis=1) + rng.normal(size=600)
        >>> branch = np.tile(["A", "B", "C", "D"], 100)
        >>> y[:400][branch == "C"] += 4
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X[:400], y[:400])
        >>> slices = explainer.find_harmful_slices(X[400:], y[400:], metadata={"branch": branch})
        >>> slices[["condition", "size"]]
               condition  size
        0  branch == "C"   100
        """
        pandas = tables.import_optional_dependency("pandas")
        check_scalar(max_slices, "max_slices", Integral, min_val=1)
        problem = _build_slice_problem(self._get_backend(), X, y, metadata)
        slices = find_slices(problem, max_slices)
        table = pandas.DataFrame(slices, columns=HarmfulSlice._fields)
        return table.astype({"size": int, "change_if_removed": float, "p_value": float})


def _build_slice_problem(backend: Backend, X: Data, y: Data, metadata: Data) -> SliceProblem:
    """Validate the arguments, and stack the validation rows below the training rows."""
    query = LossQuery(X, y)
    # This validates X and y as every other query does.
    mean_loss = backend.compute_mean_loss(query)
    validation_count = count_rows(y)
    if validation_count < MIN_VALIDATION_ROWS:
        raise ValueError(
            f"find_harmful_slices needs at least {MIN_VALIDATION_ROWS} validation rows, to "
            f"split between search and confirmation; X has {validation_count}. Pass more rows "
            "with trusted labels, or use top_groups to measure groups that you suspect."
        )
    train, validation = backend.targets, backend.encoding.encode_targets(y, validation_count)
    classes = backend.encoding.classes
    if classes is None:
        labels = np.vstack([train.original_y, validation.original_y])
        targets, class_counts = labels.T, [0] * labels.shape[1]
    else:
        targets = np.hstack([train.class_indices, validation.class_indices])
        labels, class_counts = backend.encoding.decode_labels(targets), list(map(len, classes))

    feature_names = getattr(backend.estimator, "feature_names_in_", None)
    features = columns.read_features(backend.X, X, feature_names)
    visible_columns = features.columns + columns.read_labels(labels, classes is not None)
    metadata_columns = columns.read_metadata(
        metadata,
        backend.n_samples,
        len(labels),
        backend.pandas_index,
        {column.name for column in visible_columns},
    )

    def compute_loss_changes(row_sets: list[IndexArray]) -> Array:
        return backend.compute_group_loss_changes(query, RowGroups(row_sets))

    column_set = features._replace(columns=metadata_columns + visible_columns)
    compute_residuals = _build_residual_function(backend, X, validation, mean_loss)
    return SliceProblem(
        column_set,
        targets,
        class_counts,
        backend.has_weight,
        compute_loss_changes,
        compute_residuals,
    )


def _build_residual_function(
    backend: Backend, X: Data, targets: EncodedTargets, mean_loss: float
) -> Callable[[IndexArray], Array] | None:
    """Build `SliceProblem.compute_residuals`, for a squared error or one output's probabilities."""
    classes = backend.encoding.classes
    if classes is None:
        method, expected = "predict", targets.original_y
    elif len(classes) == 1 and hasattr(backend.estimator, "predict_proba"):
        method, expected = "predict_proba", np.eye(len(classes[0]))[targets.class_indices[0]]
    else:
        return None
    # A transformer with copy=False would modify the user's rows.
    residuals = expected - predict_table(backend.estimator, deepcopy(X), method, backend.encoding)
    # The estimator matches the backend's optimum only up to its solver's tolerance.
    if classes is None and not math.isclose(np.mean(residuals**2), mean_loss, rel_tol=0.01):
        return None

    # A confirmed slice's residuals are read again in the next round.
    @cache
    def refit_residuals(rows: tuple[int, ...]) -> Array:
        groups = RowGroups([np.array(rows, np.intp)])
        return residuals - backend.compute_prediction_changes(X, method, groups).values[..., 0]

    return lambda rows: refit_residuals(tuple(rows)) if len(rows) else residuals
