"""The data sets of `real_labels.py`, with a tuned model's predictions and cleanlab's flags."""

from functools import cache

import numpy as np
import pandas as pd
import real_errors
from cleaning import MODEL, flip_labels, select_C_by_cross_validation
from cleanlab.filter import find_label_issues as find_cleanlab_issues
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from skinfluence import InfluenceExplainer, find_label_issues

SEEDS = (200, 201, 202)


def compute_f1(is_wrong, is_flagged):
    return 2 * np.sum(is_wrong & is_flagged) / (is_wrong.sum() + is_flagged.sum())


def predict_out_of_fold(model, X, y, seed):
    folds = StratifiedKFold(5, shuffle=True, random_state=seed)
    return cross_val_predict(model, X, y, cv=folds, method="predict_proba")


class LabelNoiseCase:
    def __init__(self, dataset, seed=SEEDS[0]):
        self.name, self.source, self.X, self.given_labels, self.true_labels, self.proba = dataset
        self.is_wrong = self.given_labels != self.true_labels
        if self.X is not None:
            tuned_model = clone(MODEL).set_params(
                C=select_C_by_cross_validation(self.X, self.given_labels)
            )
            self.proba = predict_out_of_fold(tuned_model, self.X, self.given_labels, seed)
            # skinfluence gets the default C.
            self.explainer = InfluenceExplainer(MODEL).fit(self.X, self.given_labels)
        self.cleanlab_flags = find_cleanlab_issues(self.given_labels, self.proba, n_jobs=1)
        self.cleanlab_score = -self.proba[np.arange(len(self.given_labels)), self.given_labels]

    def find_issues(self, **options):
        """Return the table of `label_issues`, or of `find_label_issues` without features."""
        if self.X is None:
            return self.find_issues_from_proba(**options)
        return self.explainer.label_issues(**options).sort_index()

    def find_issues_from_proba(self, **options):
        return find_label_issues(self.given_labels, self.proba, **options).sort_index()

    def review_top_rows(self, issues, row_count=100):
        """Return the true labels of the first `row_count` rows in review order, as a Series."""
        row_indices = issues.nsmallest(row_count, "review_order").index
        # Where the true class is unknown (-1), use the model's most probable other class.
        alternatives = issues.loc[row_indices, "alternative"]
        return pd.Series(
            np.where(
                self.true_labels[row_indices] < 0, alternatives, self.true_labels[row_indices]
            ),
            row_indices,
        )


def load_datasets(directory, split, seed=SEEDS[0]):
    """Return the data sets with features in `split`, which is "held out" or "development"."""
    if split == "held out":
        return list(real_errors.load_held_out_sets(directory))
    return list(real_errors.load_development_sets(directory, seed))


@cache
def build_real_cases(directory, split, seed=SEEDS[0]):
    datasets = load_datasets(directory, split, seed)
    if split == "development":
        datasets += real_errors.load_cifar_sets(directory)
    return [LabelNoiseCase(dataset, seed) for dataset in datasets]


@cache
def build_rare_error_cases(directory):
    return list(map(LabelNoiseCase, real_errors.load_rare_error_sets(directory)))


@cache
def build_flipped_cases(directory, split, flip_rate, seed=SEEDS[0]):
    """Return one case per feature matrix, with its trusted labels flipped at `flip_rate`."""
    datasets = [
        dataset for dataset in load_datasets(directory, split) if "majority" not in dataset.name
    ]
    return [
        LabelNoiseCase(
            dataset._replace(given_labels=flip_labels(dataset.true_labels, flip_rate, 1, seed)[0]),
            seed,
        )
        for dataset in datasets
    ]
