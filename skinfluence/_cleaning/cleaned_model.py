"""`CleanedModel`: label cleaning as a scikit-learn meta-estimator."""

from typing import Any, Literal, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.validation import check_is_fitted

from .._sklearn import fitting, routing
from .._sklearn.delegation import DelegatingMetaEstimator
from .._sklearn.inputs import check_labels_not_ragged, check_targets, count_rows
from .._sklearn.training_set import TrainingSet, select_kernel_columns
from .._sklearn.wrappers import iter_wrappers
from .._utils.arrays import canonicalize_sparse
from .._utils.indexing import check_group_labels, get_pandas_index
from .._utils.typing import Data, Estimator, Frame
from .annotator_effects import parse_annotator_ids
from .detector import warn_if_weak_model
from .detector_builder import build_detector_from_estimator, is_single_matrix_linear_model
from .fit_check import fit_fallback_if_cleaning_degrades
from .training_labels import compute_training_labels


class CleanedModel(DelegatingMetaEstimator):
    """Detect wrong labels in `fit`, then fit an estimator on the cleaned data.

    Without a review it acts only on random label noise, and so leaves clean data mostly
    unchanged. Reviewed rows get their reviewed labels. If those show that the errors are
    systematic, other rows are relabelled too.

    Parameters
    ----------
    estimator : estimator
        Any unfitted classifier or regressor, or a pipeline that ends in one. A linear model's
        labels are scored as in `InfluenceExplainer.label_issues`, and any other estimator's by
        five-fold cross-validation.
    strategy : {"weight", "drop", "relabel"}, default="weight"
        "weight" weights each row by the probability that its label is correct. After a review, a
        row may get another class, and each class's weights sum to its expected size. Weights
        cannot pass through a resampler, so in such a pipeline it acts as "drop".
        "drop" drops the rows that are probably wrong, and "relabel" gives them their suggested
        labels. Only reviewed labels can add or remove a class.
    noise : {"auto", "random"}, default="auto"
        "random" declares the labels to be outcomes, such as defaults or claims, which are wrong
        only at random. "auto" assumes that too, until a review shows otherwise.

    Attributes
    ----------
    estimator_ : estimator
        A clone of `estimator`, fitted on the cleaned data.
    issues_ : DataFrame
        The columns of `find_label_issues` for the training rows, with the scores that were acted
        on. Without a review they are those of ``noise="random"``.

    See Also
    --------
    InfluenceExplainer.label_issues : Rank the training rows by the probability of a wrong label.
    find_label_issues : Find wrong labels from out-of-fold predictions.
    ReviewWidget : Review suspect labels in a notebook.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> X, y = [[i] for i in range(20)], [*range(19), 500]
    >>> CleanedModel(LinearRegression()).fit(X, y).predict([[19]]).round(3)
    array([19.])
    """

    # The estimator's own requests decide whether weights are routed here.
    __metadata_request__score = {"sample_weight": False}

    def __init__(
        self,
        estimator: Estimator,
        *,
        strategy: Literal["weight", "drop", "relabel"] = "weight",
        noise: Literal["auto", "random"] = "auto",
    ) -> None:
        self.estimator = estimator
        self.strategy = strategy
        self.noise = noise

    def fit(
        self,
        X: Data,
        y: Data,
        *,
        groups: Data = None,
        reviewed: Any = None,
        annotators: Data = None,
        **fit_params: Any,
    ) -> Self:
        """Score the labels, and fit a clone of `estimator` on the cleaned data.

        Parameters
        ----------
        X : array-like, frame or sparse matrix
            Training rows, in any form that the estimator takes.
        y : array-like of shape (n_train,) or (n_train, n_outputs)
            Training labels or targets, as they were given.
        groups : array-like of shape (n_train,), default=None
            A group label per row, such as a customer id. Each row is predicted by a fit without
            its group. The groups are also passed to a hyperparameter search in `estimator`.
        reviewed : Series or dict, default=None
            Confirmed labels or targets of some rows, whether or not they differ from `y`: a
            Series indexed like the training data, or ``{position: label}``. A missing value means
            "unsure", and is skipped. A label may name a class that `y` lacks, and also applies to
            exact copies of its row.
        annotators : array-like of shape (n_train,), default=None
            The id of whoever gave each row's label. The rows of an annotator who makes more errors
            than the others get higher scores, and so lower weights. A missing id means "unknown".
            It is not passed to `estimator`.
        **fit_params : dict
            Passed to every fit of `estimator`. ``sample_weight`` is routed to a pipeline's final
            estimator, with or without that estimator's name as a prefix.

        Returns
        -------
        self

        Warns
        -----
        UserWarning
            If a classifier predicts worse after cleaning, as Gaussian naive Bayes can. It is then
            fitted on `y` with only the reviewed labels applied.
        """
        self._check_params()
        training_set = self._build_training_set(X, y, groups, fit_params)
        index = get_pandas_index(X, y)
        column_names = getattr(y, "columns", None)
        annotator_ids = parse_annotator_ids(
            annotators, count_rows(training_set.y), index, training_set.sample_weight
        )
        detector = build_detector_from_estimator(self.estimator, training_set, self.noise)
        report = detector.build_report(
            detector.parse_reviewed_labels(reviewed, index, column_names),
            annotator_ids=annotator_ids,
        )

        is_weighted = self.strategy == "weight" and routing.supports_sample_weight(self.estimator)
        strategy = "drop" if self.strategy == "weight" and not is_weighted else self.strategy
        cleaned_labels = compute_training_labels(report, strategy, training_set.sample_weight)
        cleaned_set = training_set
        if (cleaned_labels.labels != report.given_labels).any():
            cleaned_set = cleaned_set.with_labels(cleaned_labels.labels)
        kept_indices = np.arange(len(cleaned_labels.weights))
        if not is_weighted:
            kept_indices = np.flatnonzero(cleaned_labels.weights)
        elif (cleaned_labels.weights != 1).any():
            cleaned_set = cleaned_set.with_scaled_weights(cleaned_labels.weights)
        cleaned_estimator = cleaned_set.select_rows(kept_indices).fit_estimator(
            fitting.clone_with_frozen_parts(self.estimator)
        )

        fallback_estimator = None
        # A convex model minimises its loss on the cleaned data, so it needs no fallback.
        if is_classifier(self.estimator) and not is_single_matrix_linear_model(self.estimator):
            fallback_estimator = fit_fallback_if_cleaning_degrades(
                self.estimator,
                training_set,
                report,
                cleaned_labels,
                lambda row_indices: cleaned_estimator.predict(
                    training_set.select_inputs(row_indices, kept_indices)
                ),
            )
        self.estimator_ = cleaned_estimator if fallback_estimator is None else fallback_estimator
        self._kernel_column_indices = (
            kept_indices if training_set.is_pairwise and fallback_estimator is None else None
        )
        self._issue_table_inputs = report, index, column_names
        self._weak_model_message = detector.weak_model_message
        return self

    @property
    def issues_(self) -> Frame:
        """The table of label issues in the training data."""
        check_is_fitted(self)
        report, index, column_names = self._issue_table_inputs
        warn_if_weak_model(self._weak_model_message)
        return report.to_frame(index, column_names)

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Call the fitted estimator's ``score``."""
        X = self._prepare_prediction_input(X)
        return fitting.compute_estimator_score(self.estimator_, X, y, sample_weight)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return a router that forwards the metadata that `estimator` requests."""
        mapping = (
            MethodMapping().add(caller="fit", callee="fit").add(caller="score", callee="score")
        )
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(estimator=self.estimator, method_mapping=mapping)

    def _check_params(self) -> None:
        if self.strategy not in ("weight", "drop", "relabel"):
            raise ValueError(
                f"strategy must be 'weight', 'drop' or 'relabel'; got {self.strategy!r}."
            )
        if self.noise not in ("auto", "random"):
            raise ValueError(
                f"noise must be 'auto' or 'random'; got {self.noise!r}. 'auto' allows any kind of "
                "error that a review shows."
            )
        if any(isinstance(wrapper, FrozenEstimator) for wrapper in iter_wrappers(self.estimator)):
            raise ValueError(
                "estimator is frozen, so it cannot be refitted on the cleaned data. Pass it "
                "without FrozenEstimator."
            )
        supports_weights = routing.supports_sample_weight(self.estimator)
        supports_weight_strategy = supports_weights or routing.has_resampler(self.estimator)
        if self.strategy == "weight" and not supports_weight_strategy:
            raise ValueError(
                "estimator accepts no sample_weight, which strategy='weight' requires. Use "
                "strategy='drop'."
            )

    def _build_training_set(
        self, X: Data, y: Data, groups: Data, fit_params: dict[str, Any]
    ) -> TrainingSet:
        if y is None:
            check_targets(y, 0, None)
        check_labels_not_ragged(y)
        X, y = indexable(canonicalize_sparse(X), y)
        row_count = count_rows(y)
        fitting.check_kernel_memory_limit(self.estimator, row_count)
        group_labels = check_group_labels(groups, row_count, get_pandas_index(X, y))
        group_ids = None if group_labels is None else group_labels.to_group_ids(row_count)
        return TrainingSet.for_estimator(self.estimator, X, y, None, group_ids, fit_params)

    def _prepare_prediction_input(self, X: Data) -> Data:
        X = super()._prepare_prediction_input(X)
        if self._kernel_column_indices is None:
            return X
        return select_kernel_columns(X, self._kernel_column_indices)
