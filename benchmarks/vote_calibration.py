"""Fit the three coefficients of the calibration for shared errors, with each source left out."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from vote_accuracy import print_table
from vote_sets import HELD_OUT_NAMES, load_real_sets, simulate_sets

from skinfluence._cleaning.annotators.aggregation import fit_vote_posterior, parse_reviewed_items
from skinfluence._cleaning.annotators.shared_errors import COEFFICIENTS, SharedErrorCalibration
from skinfluence._cleaning.annotators.votes import parse_votes

SIMULATED_SET_WEIGHT = 0.4
MAX_ITEM_COUNT = 700
MEAN_ERROR_WEIGHT = 0.1
MEAN_ERROR_SCALE = 0.03


class Case(NamedTuple):
    source: str
    weight: float
    calibration: SharedErrorCalibration
    proba: np.ndarray
    is_correct: np.ndarray

    def compute_confidence(self, coefficients):
        return (
            replace(self.calibration, coefficients=coefficients).calibrate(self.proba).max(axis=0)
        )


def report_calibration(directory):
    real_sets = [s for s in load_real_sets(directory) if s.name not in HELD_OUT_NAMES]
    cases = [
        *_build_cases(real_sets, 1),
        *_build_cases(simulate_sets(directory, 0), SIMULATED_SET_WEIGHT),
    ]
    print(f"Fitted {_fit_coefficients(cases).round(1)}; in the package {COEFFICIENTS}.\n")
    records = []
    for source in dict.fromkeys(case.source for case in cases):
        variants = {
            "Uncalibrated": np.array([-100, 0, 0]),
            "In the package": np.array(COEFFICIENTS),
            "Source left out": _fit_coefficients([c for c in cases if c.source != source]),
        }
        records += [
            {"Overconfidence": source}
            | {
                name: 100 * (case.compute_confidence(coefficients) - case.is_correct).mean()
                for name, coefficients in variants.items()
            }
            for case in cases
            if case.source == source
        ]
    print_table(pd.DataFrame(records).groupby("Overconfidence", sort=False).mean())


def _build_cases(vote_sets, set_weight):
    """Yield a case for each set and number of votes per item, with and without features."""
    for vote_set in vote_sets:
        samples = [sample for _, sample in vote_set.iter_samples([0])]
        item_indices = np.random.default_rng(0).permutation(len(vote_set.X))[:MAX_ITEM_COUNT]
        for sample in samples:
            votes = parse_votes(sample.votes)
            for X in (None, sample.X):
                proba, _, matrix = fit_vote_posterior(
                    votes, parse_reviewed_items(None, votes), X, None
                )
                is_correct = votes.classes[proba.argmax(axis=0)] == sample.true_labels
                yield Case(
                    vote_set.name.split(" (")[0],
                    set_weight / len(samples),
                    SharedErrorCalibration.from_posterior(matrix, proba),
                    proba.take(item_indices, axis=1),
                    is_correct[item_indices],
                )


def _fit_coefficients(cases):
    """Minimise the log loss of the claim that each label is correct, and the error of its mean.

    The latter has a Cauchy loss. Otherwise the sets whose errors no vote reveals would make the
    probabilities of all others too low.
    """

    def compute_loss(coefficients):
        loss = 0.0
        for case in cases:
            confidence = np.clip(case.compute_confidence(coefficients), 1e-6, 1 - 1e-6)
            loss -= (
                case.weight * np.log(np.where(case.is_correct, confidence, 1 - confidence)).mean()
            )
            mean_error = (confidence - case.is_correct).mean()
            loss += case.weight * MEAN_ERROR_WEIGHT * np.log1p((mean_error / MEAN_ERROR_SCALE) ** 2)
        return loss

    return minimize(compute_loss, [7, 1, -2], tol=1e-3).x
