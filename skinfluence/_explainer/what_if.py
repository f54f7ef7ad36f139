"""Explainer methods for other perturbations: group removal, additions, relabeling and flips."""

from numbers import Integral
from typing import Any, Literal

from sklearn.utils import Bunch, check_scalar

from .._queries.flip import criteria, flip_search
from .._queries.flip.coefficient_criteria import build_coefficient_flip_criteria
from .._sklearn.inputs import count_rows
from .._utils import tables
from .._utils.typing import Array, Data, Estimator, Frame
from .._utils.validation import check_finite_scalar
from .backends.base import LossQuery
from .estimator import BaseExplainer, build_loss_query
from .random_groups import compute_group_p_values
from .tree_flip import count_supervised_leaf_encoders, find_tree_flip_set


class WhatIfMixin(BaseExplainer):
    def explain_groups(
        self,
        X: Data,
        y: Data,
        groups: Any,
        *,
        reduce: Literal["mean"] | None = None,
        sample_weight: Data = None,
    ) -> Array:
        """Compute the exact change in test loss if each group of rows is dropped together.

        Parameters
        ----------
        X, y : array-like
            Test rows and their labels.
        groups : array-like, dict or list
            One label per training row, with the groups in sorted label order. Or a list
            or dict whose values are each an array of positions or a boolean mask.
        reduce : {None, "mean"}, default=None
            "mean" averages over the test rows, so the result loses its first axis.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean.

        Returns
        -------
        ndarray of shape (n_test, n_groups)

        See Also
        --------
        top_groups : Rank groups by their effect on the test loss.
        refit_without : Fit the estimator without some rows.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> groups = {"first": [0, 1], "last": [3, 4]}
        >>> explainer.explain_groups([[5]], [5], groups=groups).round(2).tolist()
        [[28.44, -16.0]]
        """
        query = build_loss_query(X, y, reduce, sample_weight)
        return self._get_backend().compute_group_loss_changes(query, self._validate_groups(groups))

    def top_groups(
        self,
        X: Data,
        y: Data,
        groups: Any,
        *,
        sample_weight: Data = None,
        n_random: int = 99,
    ) -> Frame:
        """Rank groups of training rows, such as sources, by their effect on the test loss.

        Parameters
        ----------
        X, y : array-like
            Test rows and their labels.
        groups : array-like, dict or list
            One label per training row, with the groups in sorted label order. Or a list
            or dict whose values are each an array of positions or a boolean mask.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean.
        n_random : int, default=99
            The number of random groups behind each ``p_value``, which is at least
            ``1 / (n_random + 1)``. Each costs a refit. Groups whose sizes differ by less than a
            factor of about 2 share them. With 0, the column is omitted.

        Returns
        -------
        DataFrame
            Indexed by group, most harmful first. Columns: ``size``; ``change_if_removed``
            (in the mean test loss, by an exact refit); its ``standard_error`` over the test
            rows; and ``p_value``, the probability that dropping a random group of the same size
            lowers that loss at least as much. It is not adjusted for the number of groups.

        See Also
        --------
        explain_groups : The change in test loss if each group is dropped.
        find_harmful_slices : Search for harmful groups of rows.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> sources = ["a", "a", "b", "b", "c"]
        >>> ranking = explainer.top_groups([[5], [6]], [5, 6], groups=sources, n_random=0)
        >>> ranking.index[0]  # the most harmful source
        'c'
        """
        pandas = tables.import_optional_dependency("pandas")
        check_scalar(n_random, "n_random", Integral, min_val=0)
        backend, row_groups = self._get_backend(), self._validate_groups(groups)
        query = LossQuery(X, y, sample_weight)
        mean_loss_deltas, standard_errors = backend.compute_group_mean_and_standard_error(
            query, row_groups
        )
        group_names = range(len(mean_loss_deltas)) if row_groups.names is None else row_groups.names
        table = pandas.DataFrame(
            {
                "size": list(map(len, row_groups.row_indices)),
                "change_if_removed": mean_loss_deltas,
                "standard_error": standard_errors,
            },
            pandas.Index(
                group_names, name=getattr(groups, "name", None) or "group", tupleize_cols=False
            ),
        )
        if n_random:
            table["p_value"] = compute_group_p_values(
                backend, query, row_groups, mean_loss_deltas, n_random
            )
        return table.sort_values("change_if_removed", kind="stable")

    def explain_additions(
        self,
        X: Data,
        y: Data,
        X_new: Data,
        y_new: Data,
        *,
        groups: Any = None,
        reduce: Literal["mean"] | None = None,
        sample_weight: Data = None,
    ) -> Array:
        """Compute the change in test loss if each new row is added to the training rows.

        Parameters
        ----------
        X, y : array-like
            Test rows and their labels.
        X_new, y_new : array-like
            The candidate rows and their labels. Each has a weight of 1.
        groups : array-like, dict or list, default=None
            Groups of the new rows, given as in `explain_groups`. Each is added as a
            whole, with an exact refit.
        reduce : {None, "mean"}, default=None
            "mean" averages over the test rows, so the result loses its first axis.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean.

        Returns
        -------
        ndarray of shape (n_test, n_new) or (n_test, n_groups)
            Negative for rows whose addition lowers the loss.

        See Also
        --------
        explain : The change in test loss if each training row is dropped.
        explain_relabel : The change in test loss if a row is relabeled.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> changes = explainer.explain_additions([[5]], [5], X_new=[[5], [5]], y_new=[5, 20])
        >>> (changes < 0).tolist()  # only the first candidate lowers the loss
        [[True, False]]
        """
        query = build_loss_query(X, y, reduce, sample_weight)
        return self._get_backend().compute_addition_loss_changes(query, X_new, y_new, groups)

    def explain_relabel(
        self,
        X: Data,
        y: Data,
        rows: Data,
        labels: Data,
        *,
        reduce: Literal["mean"] | None = None,
        sample_weight: Data = None,
    ) -> Array:
        """Compute the change in test loss if each of `rows` is relabeled, one at a time.

        Parameters
        ----------
        X, y : array-like
            Test rows and their labels.
        rows : array-like of int
            Positions of training rows.
        labels : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Their new labels or targets, in the order of `rows`; for a mask, the training
            order. If both are Series with the same index labels, they are matched by those.
        reduce : {None, "mean"}, default=None
            "mean" averages over the test rows, so the result loses its first axis.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean.

        Returns
        -------
        ndarray of shape (n_test, n_rows)
            Negative where the new label is better.

        See Also
        --------
        label_issues : Rank the training rows by the probability of a wrong label.
        explain_additions : The change in test loss if a row is added.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> explainer.explain_relabel([[5]], [5], rows=[4], labels=[4]).round(2).tolist()
        [[-16.0]]
        """
        backend, row_indices = self._get_backend(), self._validate_row_indices(rows)
        query = build_loss_query(X, y, reduce, sample_weight)
        if not len(row_indices) and not count_rows(labels):
            no_targets = backend.targets.select_rows(row_indices)
            return backend.compute_relabeling_loss_changes(query, row_indices, no_targets)
        new_targets = backend.encoding.encode_targets(labels, len(row_indices), ("rows", "labels"))
        if hasattr(labels, "iloc") and hasattr(rows, "iloc"):
            # Both have a pandas index, so align `labels` with `rows` on it.
            row_index_labels = rows.index
            if rows.dtype.kind == "b" and backend.pandas_index is not None:
                row_index_labels = backend.pandas_index[row_indices]
            if labels.index.is_unique and row_index_labels.is_unique:
                label_indices = labels.index.get_indexer(row_index_labels)
                new_targets = (
                    new_targets.select_rows(label_indices)
                    if (label_indices >= 0).all()
                    else new_targets
                )
        return backend.compute_relabeling_loss_changes(query, row_indices, new_targets)

    def refit_without(self, rows: Data) -> Estimator:
        """Return a copy of the estimator that is fitted without some training rows.

        Every pipeline step is refitted, except those in ``fixed_steps_``. A search thus keeps
        its selected parameters and its cross-validation scores, and a `LeafEncoder` keeps its
        trees except under ``method="refit"``. The explainer is not modified.

        Parameters
        ----------
        rows : array-like of int or bool
            Positions of the training rows to drop, or a mask.

        Returns
        -------
        estimator
            Of the same type as `estimator`, and converged. Under ``method="refit"`` it is as
            ``fit`` left it, and a ``...CV`` model is replaced by the plain model it selected.

        See Also
        --------
        explain_groups : The change in test loss if each group is dropped.
        RemovalCurveDisplay : Plot the test loss as harmful rows are dropped.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> explainer.refit_without([4]).predict([[5]]).round(2).tolist()
        [5.0]
        """
        return self._get_backend().refit_without_rows(self._validate_row_indices(rows))

    def smallest_flip(
        self,
        X: Data = None,
        *,
        coef: str | int | None = None,
        change: Literal["sign", "significance", "reversal"] = "sign",
        max_fraction: float = 0.1,
    ) -> Bunch:
        """Find a small set of training rows whose removal flips a prediction or a coefficient.

        The set's size is an upper bound: a smaller one may exist. After a `LeafEncoder`, the
        prediction is that of the trees, which are refitted to confirm the flip even if frozen.

        Parameters
        ----------
        X : array-like with one row, default=None
            The test row whose class is to change.
        coef : str or int, default=None
            Instead of X, the name or index of the feature whose coefficient is to change.
        change : {"sign", "significance", "reversal"}, default="sign"
            The property of the coefficient to change. "reversal" makes it significant with the
            opposite sign. Significance is at 5%, two-sided, and needs a model without a penalty.
            Standard errors are HC1, or clustered if `fit` was given groups.
        max_fraction : float, default=0.1
            The largest fraction of the training rows to drop.

        Returns
        -------
        Bunch
            ``found``, true once an exact refit confirms the change, and ``rows``, the
            positions to drop (empty if none were found).

        See Also
        --------
        refit_without : Fit the estimator without some rows.
        top_influences : List the most influential training rows.

        References
        ----------
        Broderick, Giordano and Meager (2020), An automatic finite-sample robustness metric.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[i] for i in range(20)], [*range(19), -500]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> result = explainer.smallest_flip(coef=0)  # the last row makes the slope negative
        >>> bool(result.found), result.rows.tolist()
        (True, [19])
        """
        check_finite_scalar(
            max_fraction, "max_fraction", min_val=0, max_val=1, include_boundaries="right"
        )
        state = self._get_state("smallest_flip")
        if (X is None) == (coef is None):
            raise ValueError(
                "Pass exactly one of X (a single test row) and coef (a feature's name or index)."
            )
        if change not in (("sign",) if coef is None else ("sign", "significance", "reversal")):
            raise ValueError(
                f"change must be 'sign', or with coef 'significance' or 'reversal'; got {change!r}."
            )
        max_dropped_rows = int(max_fraction * state.n_samples)
        if count_supervised_leaf_encoders(state):
            return find_tree_flip_set(self._get_newton_backend(), X, max_dropped_rows)
        evaluation_set = None
        if coef is None:
            evaluation_set = state.problem.build_evaluation_set(X, requires_y=False)
            flip_criteria = criteria.build_class_flip_criteria(state, evaluation_set)
        else:
            flip_criteria = build_coefficient_flip_criteria(state, coef, change)
        return flip_search.find_smallest_flip_set(
            state, flip_criteria, evaluation_set, max_dropped_rows
        )
