"""Infer each item's class from its votes and an optional model, by expectation–maximisation.

Every item has the same weight in the likelihood. So the fit stays unbiased if the items that got a
second vote were chosen by their first.
"""

import numpy as np

from ..._utils.arrays import safe_divide
from ..._utils.typing import Array
from ..class_noise.class_scores import apply_softmax_inplace
from .assignment import AssignmentModel, estimate_intraclass_correlation
from .confusion import ConfusionModel
from .item_prior import ItemPrior
from .rules import RuleModel, find_rule_pairs
from .vote_matrix import VoteMatrix

# The likelihood is nearly flat in the class frequencies, so a tolerance on it would stop anywhere.
# More iterations than these do not improve the accuracy on the development sets.
ITERATION_COUNT = 24
_ITERATIONS_PER_PRIOR_UPDATE = 6
# Single votes cannot identify the class frequencies, nor tell a bias from an assignment. So the
# priors favour their labels, by these heuristics. With s the fraction of the items that have only
# one vote, each item's votes count as this multiple of s² in the class frequencies, without and
# with a model of the features.
_FREQUENCY_PRIOR_WEIGHT = 2.0
_FREQUENCY_PRIOR_WEIGHT_WITH_FEATURES = 0.5
# This power of s is added to the intraclass correlation of the assignment. Multiplied by the next
# constant, it is also the failure rate of a model of the features.
_SINGLE_VOTE_PRIOR_POWER = 6
_MAX_MODEL_FAILURE_RATE = 0.2


class ConsensusModel:
    """The posterior of n items."""

    def __init__(self, votes: VoteMatrix) -> None:
        is_rule_pair = find_rule_pairs(votes)
        other_votes = votes.select_pairs(~is_rule_pair)
        self.confusion_model = None if is_rule_pair.all() else ConfusionModel(other_votes)
        self.rule_model = None
        trusted_label_counts = other_votes.item_label_counts
        if is_rule_pair.any():
            rule_votes = votes.select_pairs(is_rule_pair)
            rule_count = np.count_nonzero(rule_votes.annotator_vote_counts)
            annotator_count = np.count_nonzero(votes.annotator_vote_counts)
            self.rule_model = RuleModel(
                rule_votes, other_votes.item_vote_counts == 0, float(rule_count / annotator_count)
            )
            rule_label_counts = self.rule_model.presumption * rule_votes.item_label_counts
            trusted_label_counts = trusted_label_counts + rule_label_counts

        vote_counts = votes.item_vote_counts
        single_vote_fraction = np.sum(vote_counts == 1) / np.count_nonzero(vote_counts)
        label_counts = trusted_label_counts @ safe_divide(1, vote_counts)
        self.class_pseudo_counts = single_vote_fraction**2 * label_counts
        self.single_vote_prior_weight = single_vote_fraction**_SINGLE_VOTE_PRIOR_POWER
        correlation = max(estimate_intraclass_correlation(other_votes), 0)
        correlation += self.single_vote_prior_weight
        self.assignment_model = (
            AssignmentModel(other_votes, correlation)
            if correlation > 0 and self.confusion_model
            else None
        )
        # The log prior, (C, 1) or (C, n), and the log likelihoods of the votes, (C, n).
        self.log_prior = np.log(label_counts + 1)[:, None]
        self.log_likelihoods = self._compute_log_likelihoods()

    def fit_votes(self, iteration_count: int) -> None:
        """Run EM with the class frequencies as every item's prior."""
        for _ in range(iteration_count):
            proba = self.compute_posterior()
            class_counts = (
                proba.sum(axis=1) + 1 + _FREQUENCY_PRIOR_WEIGHT * self.class_pseudo_counts
            )
            self.log_prior = np.log(class_counts)[:, None]
            self._update_annotators(proba)

    def fit_votes_and_logits(self, logits: Array, iteration_count: int) -> ItemPrior:
        """Continue EM with a prior from out-of-sample `logits`, (C, n), and return that prior."""
        item_prior = ItemPrior(
            logits,
            self.compute_posterior().argmax(axis=0),
            1 + _FREQUENCY_PRIOR_WEIGHT_WITH_FEATURES * self.class_pseudo_counts,
            _MAX_MODEL_FAILURE_RATE * self.single_vote_prior_weight,
        )
        for iteration in range(iteration_count + 1):
            if iteration % _ITERATIONS_PER_PRIOR_UPDATE == 0:
                item_prior.update(apply_softmax_inplace(self.log_likelihoods.copy()))
                self.log_prior = item_prior.compute_log_prior(logits)
            if iteration < iteration_count:
                self._update_annotators(self.compute_posterior())
        return item_prior

    def compute_posterior(self) -> Array:
        """Compute each item's class probabilities, (C, n)."""
        return apply_softmax_inplace(self.log_likelihoods + self.log_prior)

    def _update_annotators(self, proba: Array) -> None:
        if self.confusion_model is not None:
            self.confusion_model.update(proba)
        class_counts = proba.sum(axis=1) + 1
        for model in (self.rule_model, self.assignment_model):
            if model is not None:
                model.update(proba, class_counts / class_counts.sum())
        self.log_likelihoods = self._compute_log_likelihoods()

    def _compute_log_likelihoods(self) -> Array:
        first_term, *other_terms = (
            model.compute_log_likelihoods()
            for model in (self.confusion_model, self.rule_model, self.assignment_model)
            if model is not None
        )
        return sum(other_terms, first_term)
