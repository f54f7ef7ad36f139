"""The peers of `aggregate_labels`: majority vote, crowd-kit's Dawid–Skene, and cleanlab."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from cleaning import MODEL, select_C_by_cross_validation
from cleanlab import multiannotator
from crowdkit.aggregation import DawidSkene
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold, cross_val_predict


class Consensus(NamedTuple):
    labels: np.ndarray
    # Each label's claimed probability of being correct.
    confidence: np.ndarray
    annotator_quality: pd.Series | None = None


def to_wide_table(vote_set):
    return vote_set.votes.pivot(index="item", columns="annotator", values="label")


def compute_majority_vote(vote_set):
    """Return the majority vote, with random ties. An annotator's quality is agreement with it."""
    votes = vote_set.votes
    proportions = pd.crosstab(votes["item"], votes["label"], normalize="index")
    noise = 1e-6 * np.random.default_rng(0).random(proportions.shape)
    labels = (proportions + noise).idxmax(axis=1).to_numpy()
    agreement = (votes["label"] == labels[votes["item"]]).groupby(votes["annotator"]).mean()
    return Consensus(labels, proportions.max(axis=1).to_numpy(), agreement)


def run_dawid_skene(vote_set):
    votes = vote_set.votes.rename(columns={"item": "task", "annotator": "worker"})
    proba = DawidSkene().fit_predict_proba(votes).sort_index()
    return Consensus(proba.idxmax(axis=1).to_numpy(), proba.max(axis=1).to_numpy())


def tune_model(vote_set):
    """Return the logistic regression whose C best predicts the majority vote, by log loss."""
    C = select_C_by_cross_validation(vote_set.X, compute_majority_vote(vote_set).labels)
    return clone(MODEL).set_params(C=C)


def predict_majority_out_of_fold(vote_set, model):
    """Return the probabilities that cleanlab requires, as its tutorial computes them."""
    labels = multiannotator.get_majority_vote_label(to_wide_table(vote_set), verbose=False)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    proba = np.zeros((len(labels), vote_set.true_labels.max() + 1))
    proba[:, np.unique(labels)] = cross_val_predict(
        model, vote_set.X, labels, cv=folds, method="predict_proba"
    )
    return proba


def run_crowdlab(vote_set, model):
    result = multiannotator.get_label_quality_multiannotator(
        to_wide_table(vote_set),
        predict_majority_out_of_fold(vote_set, model),
        verbose=False,
    )
    items = result["label_quality"]
    return Consensus(
        items["consensus_label"].to_numpy(),
        items["consensus_quality_score"].to_numpy(),
        result["annotator_stats"]["annotator_quality"],
    )


def compute_activelab_order(vote_set, model):
    """Return each item's rank in ActiveLab's order; 0 is the first to get another vote."""
    proba = predict_majority_out_of_fold(vote_set, model)
    scores, _ = multiannotator.get_active_learning_scores(to_wide_table(vote_set), proba)
    return np.argsort(np.argsort(scores, kind="stable"))
