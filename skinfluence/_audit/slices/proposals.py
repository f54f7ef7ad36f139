"""Propose candidate slices from the training rows and the validation rows of the search."""

from itertools import zip_longest

import numpy as np
from scipy.stats import norm

from ..._utils.typing import Array
from . import criteria
from .beam import search_conjunctions
from .columns import ColumnSet
from .conditions import Conjunction
from .index import ConditionIndex
from .reference import build_reference_features, predict_out_of_fold


class SliceProposer:
    """Scores the labels against a reference model, and searches for conditions.

    `targets`, (outputs, N), are class indices or regression targets. `class_counts` has each
    output's number of classes, 0 for regression. `is_search`, (N,), marks the only validation
    rows whose labels are used.
    """

    def __init__(
        self,
        column_set: ColumnSet,
        index: ConditionIndex,
        targets: Array,
        class_counts: list[int],
        is_search: Array,
    ) -> None:
        self.index = index
        self.features = build_reference_features(column_set, index)
        self.outputs = list(zip(targets, class_counts, strict=True))
        self.is_search = is_search

    def predict_reference(self, is_fitted: Array, validation_share: float) -> list[Array]:
        """Predict each output from the training rows of `is_fitted` and the search rows.

        The search rows together weigh `validation_share` times as much as those training rows.
        """
        search_weight = validation_share * is_fitted.sum() / self.is_search.sum()
        weights = np.where(self.is_search, search_weight, is_fitted)
        weights /= max(search_weight, 1.0)
        return [
            predict_out_of_fold(
                self.features,
                y if class_count else _clip_targets(y, self.is_search),
                class_count,
                weights,
                self.index.train_count,
            )
            for y, class_count in self.outputs
        ]

    def compute_errors(self, predictions: list[Array]) -> Array:
        """Compute each label's disagreement with `predictions`, summed over the outputs, (N,).

        It is one minus the label's probability, or the absolute standardized residual.
        """
        errors = np.zeros(self.index.row_count)
        for (y, class_count), prediction in zip(self.outputs, predictions, strict=True):
            if class_count:
                errors += 1 - prediction[np.arange(len(y)), y]
            else:
                errors += abs(criteria.standardize_residuals(y - prediction[:, 0], self.is_search))
        return errors

    def compute_log_ratios(self, predictions: list[Array], is_region: Array) -> Array:
        """Compute each row's log-likelihood ratio of a corruption against `predictions`, (N,).

        The corruption is the likeliest one for the training rows of `is_region`.
        """
        total = np.zeros(self.index.row_count)
        for (y, class_count), prediction in zip(self.outputs, predictions, strict=True):
            if class_count:
                log_ratios = criteria.compute_class_log_ratios(y, prediction)
                total += log_ratios[:, log_ratios[is_region].sum(axis=0).argmax()]
            else:
                residuals = criteria.standardize_residuals(y - prediction[:, 0], self.is_search)
                mean, scale = residuals[is_region].mean(), max(residuals[is_region].std(), 1.0)
                total += norm.logpdf(residuals, mean, scale) - norm.logpdf(residuals)
        return total

    def propose_by_harm(self, harm: Array, is_active: Array, count: int) -> list[Conjunction]:
        """Return conjunctions whose rows have a high sum of `harm`, (N,)."""
        criterion = criteria.build_harm_criterion(harm, is_active)
        return search_conjunctions(self.index, criterion, count)

    def propose_by_likelihood(
        self, predictions: list[Array], is_active: Array, count: int
    ) -> list[Conjunction]:
        """Return regions whose labels contradict `predictions`, with and without a class."""
        proposal_lists = []
        for (y, class_count), prediction in zip(self.outputs, predictions, strict=True):
            if class_count:
                criterion = criteria.build_class_criterion(y, prediction, is_active, self.is_search)
            else:
                residuals = criteria.standardize_residuals(y - prediction[:, 0], self.is_search)
                criterion = criteria.build_residual_criterion(residuals, is_active, self.is_search)
            proposals = []
            for region in search_conjunctions(self.index, criterion, count):
                proposals.append(region)
                if class_count:
                    proposals += self._restrict_to_excess_class(region, y, prediction, is_active)
            proposal_lists.append(proposals)
        return interleave_lists(proposal_lists)

    def _restrict_to_excess_class(
        self, region: Conjunction, y: Array, probabilities: Array, is_active: Array
    ) -> list[Conjunction]:
        """Add the condition on the class whose count in `region` most exceeds its expectation."""
        mask = self.index.compute_mask(region) & is_active
        counts = np.bincount(y[mask], minlength=probabilities.shape[1])
        has_excess_class = y == (counts - probabilities[mask].sum(axis=0)).argmax()
        for k in np.flatnonzero(self.index.is_label_condition):
            condition = self.index.conditions[k]
            if np.array_equal(self.index.compute_mask((condition,)), has_excess_class):
                return [(*region, condition)]
        return []


def _clip_targets(y: Array, is_search: Array) -> Array:
    """Clip `y` near the range of the search rows, so that sentinels do not distort a fit."""
    margin = np.ptp(y[is_search]) / 2
    return np.clip(y, y[is_search].min() - margin, y[is_search].max() + margin)


def interleave_lists(lists: list[list[Conjunction]]) -> list[Conjunction]:
    """Return the first item of each list, then the second of each, and so on."""
    return [item for items in zip_longest(*lists) for item in items if item is not None]
