"""`aggregate_labels`: the consensus of several annotators, and each one's accuracy."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import Bunch

from ..._sklearn.target_encoding import build_classification_encoding
from ..._utils import tables
from ..._utils.typing import Array, Data, Estimator, Frame, IndexArray
from ..._utils.warning_filters import warn_at_user_call
from ..class_noise.class_scores import apply_softmax_inplace
from ..review.reviewed_labels import AMBIGUOUS_KEYS_MESSAGE, validate_reviewed_labels
from .accuracy import estimate_annotator_accuracy
from .confusion import PRIOR_KAPPA
from .consensus import ITERATION_COUNT, ConsensusModel
from .item_features import check_features
from .item_logits import predict_item_logits
from .review_correction import fit_review_correction
from .shared_errors import SharedErrorCalibration, get_two_highest
from .vote_matrix import VoteMatrix
from .votes import Votes, parse_votes

_MAX_CLASS_COUNT = 1_000
# The limit on classes times items, and on classes times annotators.
_MAX_CELL_COUNT = 100_000_000


class ReviewedItems(NamedTuple):
    item_indices: IndexArray
    class_indices: IndexArray
    # The votes' classes, followed by those that occur only in the review.
    classes: Array


class VotePosterior(NamedTuple):
    """The result of `fit_vote_posterior`, before any calibration."""

    # Every item's class probabilities, without its own reviewed class, (C, items).
    proba: Array
    # The items with a vote or a reviewed label, and their votes.
    labelled_indices: IndexArray
    vote_matrix: VoteMatrix


def aggregate_labels(
    votes: Data, X: Data = None, *, estimator: Estimator = None, reviewed: Any = None
) -> Bunch:
    """Combine several annotators' votes into one label per item, and rate the annotators.

    The annotators may be people, language models or rules. Their errors are modelled, so a reliable
    one outweighs several careless ones. With `X`, a model of the features takes part too.

    Parameters
    ----------
    votes : DataFrame or array-like
        A wide table of items by annotators, in which a missing value means no vote. Or a long
        table with the columns ``item``, ``annotator`` and ``label``. It may be pandas or polars.
    X : array-like, frame or sparse matrix, default=None
        The items' features, as numbers unless `estimator` is given. The result then has one row
        per row of `X`, in that order. The ``item`` of a long table is a label of a pandas
        index, and otherwise a position.
    estimator : classifier, default=None
        An unfitted classifier or pipeline that takes a raw `X`, such as texts. A linear model's
        inputs are scored by leave-one-out predictions, and any other model is cross-validated.
    reviewed : Series or dict, default=None
        An expert's labels for some items: a Series indexed by item, or ``{position: label}``.
        They are final, and correct the estimates of all other items and annotators. A missing
        value is skipped.

    Returns
    -------
    Bunch
        labels : DataFrame
            One row per item. Columns: ``position``, ``label`` (the consensus), ``probability``
            (that it is correct), ``vote_count`` and ``review_order`` (0 is the item that should
            get the next vote).
        proba : DataFrame
            Each item's class probabilities, with one column per class.
        annotators : DataFrame
            One row per annotator. Columns: ``accuracy``, ``accuracy_std`` (its standard error)
            and ``vote_count``.

    Raises
    ------
    ValueError
        If the table is ambiguous, has only one class, or has over 1,000.

    Warns
    -----
    UserWarning
        If no item has two votes and there is neither `X` nor `reviewed`, so that nothing shows
        how accurate the annotators are.

    See Also
    --------
    find_label_issues : Find wrong labels if each row has only one.

    References
    ----------
    A. P. Dawid and A. M. Skene, "Maximum likelihood estimation of observer error-rates using the
    EM algorithm", Applied Statistics 28, 1979.

    Examples
    --------
    >>> import pandas as pd
    >>> votes = pd.DataFrame(
    ...     {
    ...         "ann": ["cat", "dog", "cat", "dog"],
    ...         "bob": ["cat", "dog", None, "dog"],
    ...         "eve": ["dog", "dog", "cat", "cat"],
    ...     }
    ... )
    >>> result = aggregate_labels(votes)
    >>> result.labels["label"].tolist()
    ['cat', 'dog', 'cat', 'dog']
    >>> result.annotators["accuracy"].idxmin()
    'eve'
    """
    pandas = tables.import_optional_dependency("pandas")
    features = check_features(X, estimator)
    parsed_votes = parse_votes(votes, X)
    review = parse_reviewed_items(reviewed, parsed_votes)
    _check_size(parsed_votes, review.classes)
    posterior = fit_vote_posterior(parsed_votes, review, features, estimator)
    vote_matrix = posterior.vote_matrix
    if X is None and not len(review.item_indices) and vote_matrix.item_vote_counts.max() == 1:
        warn_at_user_call(
            "No item in votes has more than one vote, so the annotators cannot be compared. The "
            f"probabilities and accuracies assume a Cohen's kappa of {PRIOR_KAPPA} with the "
            "true classes. Pass X or reviewed, or collect a second vote on some items."
        )

    proba, vote_correct_proba = _calibrate_posterior(posterior, review)
    uncalibrated_proba = _apply_review(posterior.proba, review)
    total_variations = np.abs(proba - uncalibrated_proba).sum(axis=0) / 2
    accuracy = estimate_annotator_accuracy(
        vote_matrix,
        vote_correct_proba.take(posterior.labelled_indices, axis=1),
        total_variations[posterior.labelled_indices],
    )
    return Bunch(
        labels=_build_label_table(parsed_votes, review, proba, uncalibrated_proba),
        proba=pandas.DataFrame(proba.T, parsed_votes.items, review.classes),
        annotators=pandas.DataFrame(accuracy._asdict(), parsed_votes.annotators),
    )


def parse_reviewed_items(reviewed: Any, votes: Votes) -> ReviewedItems:
    """Validate `reviewed` against the items and classes of `votes`."""
    # The validation needs one label per item, but reads only their number and type.
    placeholder_y = np.repeat(votes.classes[:1], len(votes.items))[:, None]
    encoding = build_classification_encoding(placeholder_y, [votes.classes])
    labels = encoding.encode_targets(placeholder_y, len(placeholder_y))
    reviewed_labels = validate_reviewed_labels(reviewed, encoding, labels, votes.items)
    if reviewed_labels.label_based_row_indices is not None:
        raise ValueError(AMBIGUOUS_KEYS_MESSAGE)
    assert reviewed_labels.encoding.classes is not None
    return ReviewedItems(
        reviewed_labels.row_indices,
        reviewed_labels.confirmed_labels.class_indices[0],
        reviewed_labels.encoding.classes[0],
    )


def _check_size(votes: Votes, classes: Array) -> None:
    if len(classes) < 2:
        raise ValueError(
            f"Every vote is {classes.tolist()[0]!r}, but a consensus requires at least two "
            "classes. If a missing vote means another class, fill that class in."
        )
    if len(classes) > _MAX_CLASS_COUNT:
        raise ValueError(
            f"votes has {len(classes):,} distinct labels, above the limit of "
            f"{_MAX_CLASS_COUNT:,} classes. Merge rare labels, or map free text to classes."
        )
    for name, count in (("items", len(votes.items)), ("annotators", len(votes.annotators))):
        if count * len(classes) > _MAX_CELL_COUNT:
            raise ValueError(
                f"votes has {count:,} {name} and {len(classes):,} classes, whose product is above "
                f"the limit of {_MAX_CELL_COUNT:,}. Aggregate the votes in parts."
            )


def fit_vote_posterior(
    votes: Votes, review: ReviewedItems, X: Data, estimator: Estimator
) -> VotePosterior:
    """Fit the votes, then a model of `X` to their consensus, then both together.

    Reviewed labels only train that model, since the likelihood of the votes cannot allow for how
    they were selected. Items with neither a vote nor a reviewed label take no part in any fit.
    """
    is_labelled = np.zeros(len(votes.items), bool)
    is_labelled[votes.item_indices] = True
    is_labelled[review.item_indices] = True
    labelled_indices = np.flatnonzero(is_labelled)
    indices_among_labelled = np.cumsum(is_labelled) - 1
    vote_matrix = VoteMatrix.from_indices(
        indices_among_labelled[votes.item_indices],
        votes.annotator_indices,
        votes.class_indices,
        (len(labelled_indices), len(votes.annotators), len(review.classes)),
    )
    model = ConsensusModel(vote_matrix)
    model.fit_votes(ITERATION_COUNT if X is None else ITERATION_COUNT // 2)

    proba = np.zeros((len(review.classes), len(votes.items)))
    proba[:, is_labelled] = model.compute_posterior()
    consensus_proba = _apply_review(proba, review).take(labelled_indices, axis=1)
    labels = consensus_proba.argmax(axis=0)
    # A model of the features cannot be trained on one class.
    if X is None or labels.min() == labels.max():
        unlabelled_log_prior = model.log_prior.copy()
    else:
        margins = np.subtract(*get_two_highest(consensus_proba))
        logits = predict_item_logits(
            X, estimator, review.classes, labelled_indices, labels, margins
        )
        item_prior = model.fit_votes_and_logits(
            logits.take(labelled_indices, axis=1), ITERATION_COUNT // 2
        )
        unlabelled_log_prior = item_prior.compute_log_prior(logits[:, ~is_labelled])
    proba[:, is_labelled] = model.compute_posterior()
    proba[:, ~is_labelled] = apply_softmax_inplace(unlabelled_log_prior)
    return VotePosterior(proba, labelled_indices, vote_matrix)


def _calibrate_posterior(posterior: VotePosterior, review: ReviewedItems) -> tuple[Array, Array]:
    """Allow for errors that annotators share, and return two arrays of shape (C, items).

    The first holds the class probabilities. The second holds the probability that a vote for each
    class is correct. The votes cannot show which annotators share errors, so there the calibration
    is one factor for all of them, except as far as the review corrects it.
    """
    votes, labelled_indices = posterior.vote_matrix, posterior.labelled_indices
    labelled_proba = posterior.proba.take(labelled_indices, axis=1)
    calibration = SharedErrorCalibration.from_posterior(votes, labelled_proba)
    proba = calibration.calibrate(posterior.proba)
    calibrated_count = votes.sum_label_values(proba.take(labelled_indices, axis=1)).sum()
    factor = min(1, calibrated_count / votes.sum_label_values(labelled_proba).sum())
    vote_correct_proba = factor * posterior.proba

    # The votes say nothing about a class that only the review has, so it calibrates nothing.
    has_voted_class = np.isin(review.class_indices, votes.pair_labels)
    if has_voted_class.any():
        correction = fit_review_correction(
            votes,
            labelled_proba,
            calibration,
            np.searchsorted(labelled_indices, review.item_indices[has_voted_class]),
            review.class_indices[has_voted_class],
        )
        for values in (proba, vote_correct_proba):
            values[:, labelled_indices] = correction.apply(values[:, labelled_indices])
    return _apply_review(proba, review), _apply_review(vote_correct_proba, review)


def _apply_review(proba: Array, review: ReviewedItems) -> Array:
    """Return a copy of `proba`, (C, items), in which the reviewed classes are certain."""
    proba = proba.copy()
    proba[:, review.item_indices] = np.eye(len(proba))[:, review.class_indices]
    return proba


def _build_label_table(
    votes: Votes, review: ReviewedItems, proba: Array, uncalibrated_proba: Array
) -> Frame:
    """Build the table of items. The review order starts with the items that have no vote.

    Another vote is likeliest to change the label whose two best classes are closest in log-odds.
    Shared errors play no part in that, since another annotator would repeat them.
    """
    vote_counts = np.bincount(votes.item_indices, minlength=len(votes.items))
    is_reviewed = np.isin(np.arange(len(vote_counts)), review.item_indices)
    highest, second_highest = get_two_highest(uncalibrated_proba)
    order = np.lexsort((-second_highest / highest, vote_counts > 0, is_reviewed))
    columns = {
        "position": np.arange(len(order)),
        "label": review.classes[proba.argmax(axis=0)],
        "probability": proba.max(axis=0),
        "vote_count": vote_counts,
        "review_order": np.argsort(order),
    }
    return tables.import_optional_dependency("pandas").DataFrame(columns, votes.items)
