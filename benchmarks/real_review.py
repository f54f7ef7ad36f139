"""Accuracy of `CleanedModel` after a review, against overwriting y with the reviewed labels."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from cleaning import MODEL, select_C_by_cross_validation
from cleanlab.filter import find_label_issues as find_cleanlab_issues
from measure import print_header, print_row
from real_cases import SEEDS, load_datasets, predict_out_of_fold
from real_flags import SPLITS
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

from skinfluence import CleanedModel, InfluenceExplainer

STRATEGIES = ("weight", "drop", "relabel")
REVIEW_COUNTS = (1, 5, 20, 50, 100)
# The lower bound on probabilities in the log loss, for classes absent from the training labels.
MIN_PROBA = 1e-6


class ReviewExperiment:
    """A data set split into 75% for training, with given labels, and 25% with true test labels."""

    def __init__(self, dataset, seed):
        self.name = dataset.name
        self.seed = seed
        self.X, self.X_test, self.given_labels, _, self.true_labels, self.y_test = train_test_split(
            dataset.X,
            dataset.given_labels,
            dataset.true_labels,
            random_state=seed,
            stratify=dataset.given_labels,
        )
        self.model = clone(MODEL).set_params(
            C=select_C_by_cross_validation(self.X, self.given_labels)
        )
        self.explainer = InfluenceExplainer(self.model).fit(self.X, self.given_labels)
        self.issues = self.explainer.label_issues()

    def select_reviewed_labels(self, labels, row_count):
        row_indices = self.issues.nsmallest(row_count, "review_order").index
        return pd.Series(labels[row_indices], row_indices)

    def fit_with_overwritten_labels(self, model, reviewed):
        labels = self.given_labels.copy()
        labels[reviewed.index] = reviewed
        return clone(model).fit(self.X, labels)

    def fit_cleaned_model(self, model, reviewed, strategy="weight"):
        return CleanedModel(model, strategy=strategy).fit(
            self.X, self.given_labels, reviewed=reviewed
        )

    def fit_after_cleanlab(self, row_count):
        """Fit after correcting cleanlab's top `row_count` rows and dropping its other flags."""
        classes, class_indices = np.unique(self.given_labels, return_inverse=True)
        proba = predict_out_of_fold(self.model, self.X, class_indices, self.seed)
        is_top = np.zeros(len(class_indices), bool)
        is_top[np.argsort(proba[np.arange(len(class_indices)), class_indices])[:row_count]] = True
        is_kept = is_top | ~find_cleanlab_issues(class_indices, proba, n_jobs=1)
        labels = np.where(is_top, self.true_labels, classes[class_indices])
        return clone(self.model).fit(self.X[is_kept], labels[is_kept])

    def compute_accuracy(self, fitted):
        return 100 * fitted.score(self.X_test, self.y_test)

    def compute_log_loss(self, fitted):
        is_true_class = self.y_test[:, None] == fitted.classes_
        proba = (fitted.predict_proba(self.X_test) * is_true_class).sum(axis=1)
        return -np.log(np.maximum(proba, MIN_PROBA)).mean()


@cache
def build_review_experiments(directory, split):
    return [
        ReviewExperiment(dataset, seed)
        for seed in SEEDS
        for dataset in load_datasets(directory, split, seed)
    ]


def compare_with_label_overwrite(experiments, get_model, strategies, review_counts):
    """Return a DataFrame with a row for each experiment, strategy and review count.

    "cleaned" is the accuracy of `CleanedModel` in percent, and "pasted" that of a fit with the
    reviewed labels written into y. "gain" and "loss_change" are the former model's accuracy and
    log loss minus the latter's.
    """
    records = []
    for experiment, review_count in product(experiments, review_counts):
        model = get_model(experiment)
        reviewed = experiment.select_reviewed_labels(experiment.true_labels, review_count)
        baseline_model = experiment.fit_with_overwritten_labels(model, reviewed)
        for strategy in strategies:
            cleaned_model = experiment.fit_cleaned_model(model, reviewed, strategy)
            record = {"name": experiment.name, "strategy": strategy, "review_count": review_count}
            record["pasted"] = experiment.compute_accuracy(baseline_model)
            record["cleaned"] = experiment.compute_accuracy(cleaned_model)
            record["gain"] = record["cleaned"] - record["pasted"]
            record["loss_change"] = experiment.compute_log_loss(
                cleaned_model
            ) - experiment.compute_log_loss(baseline_model)
            records.append(record)
    return pd.DataFrame(records)


def print_accuracy_gains(title, table):
    """Print mean gains by strategy and review count, and worst cases from 20 reviewed labels."""
    review_counts = sorted(set(table["review_count"]))
    gain_columns = [f"Gain at {count}" for count in review_counts]
    print_header(
        title,
        *gain_columns,
        "Runs at 20 to 100",
        "Runs with gain < -1",
        "Worst gain",
        "Mean log loss change",
        "Worst log loss change",
    )
    for strategy, strategy_runs in table.groupby("strategy", sort=False):
        gains = strategy_runs.groupby("review_count")["gain"].mean()
        large_reviews = strategy_runs[strategy_runs["review_count"] >= 20]
        print_row(
            strategy,
            *(f"{gain:.1f}" for gain in gains),
            len(large_reviews),
            (large_reviews["gain"] < -1).sum(),
            f"{large_reviews['gain'].min():.1f}",
            f"{large_reviews['loss_change'].mean():.3f}",
            f"{large_reviews['loss_change'].max():.3f}",
        )
    print()


def report_gain_over_label_overwrite(directory):
    """Print each strategy's gains, and each data set's accuracy with 100 reviewed labels."""
    for split in SPLITS:
        experiments = build_review_experiments(directory, split)
        table = compare_with_label_overwrite(
            experiments, lambda experiment: experiment.model, STRATEGIES, REVIEW_COUNTS
        )
        print_accuracy_gains(split, table)

        accuracies = table.query("strategy == 'weight' and review_count == 100").reset_index()
        fit_functions = {
            "As given": lambda experiment: experiment.explainer,
            "No review": lambda experiment: experiment.fit_cleaned_model(experiment.model, None),
            "cleanlab": lambda experiment: experiment.fit_after_cleanlab(100),
            "All true": lambda experiment: clone(experiment.model).fit(
                experiment.X, experiment.true_labels
            ),
        }
        for name, fit_model in fit_functions.items():
            accuracies[name] = [
                experiment.compute_accuracy(fit_model(experiment)) for experiment in experiments
            ]
        columns = ["As given", "No review", "pasted", "cleanlab", "cleaned", "All true"]
        means = accuracies.groupby("name", sort=False)[columns].mean()
        means.loc["**mean**"] = means.mean()
        print_header("Accuracy, 100 reviewed rows", *columns)
        for name, values in means.iterrows():
            print_row(name, *(f"{value:.1f}" for value in values))
        print()


def report_forest_gain(directory):
    forest = RandomForestClassifier(60, random_state=0)
    experiments = [
        experiment
        for experiment in build_review_experiments(directory, "held out")
        if experiment.seed == SEEDS[0]
    ]
    print_accuracy_gains(
        "held out",
        compare_with_label_overwrite(experiments, lambda _: forest, ["weight"], (20, 50, 100)),
    )


def report_confirmed_labels(directory):
    """Print the accuracy change from reviews that only confirm the given labels.

    Of the first rows in review order, either only the correct labels are passed as reviewed, or all
    given labels. The baselines are `CleanedModel` without a review, and no cleaning.
    """
    print_header(
        "Confirmed labels",
        "Runs",
        "Over 1 point below no review",
        "Over 1 point below no cleaning",
        "Worst change from the lower baseline",
        "Runs with more flags",
    )
    for split, kind in product(SPLITS, ("correct only", "all")):
        results = []
        experiments = build_review_experiments(directory, split)
        for experiment in (experiment for experiment in experiments if experiment.seed == SEEDS[0]):
            unreviewed_model = experiment.fit_cleaned_model(experiment.model, None)
            baselines = [
                experiment.compute_accuracy(model)
                for model in (unreviewed_model, experiment.explainer)
            ]
            for review_count in (*REVIEW_COUNTS, 300):
                reviewed = experiment.select_reviewed_labels(experiment.given_labels, review_count)
                if kind == "correct only":
                    reviewed = reviewed[reviewed == experiment.true_labels[reviewed.index]]
                cleaned_model = experiment.fit_cleaned_model(experiment.model, reviewed)
                issue_pairs = [
                    (cleaned_model.issues_, unreviewed_model.issues_),
                    (experiment.explainer.label_issues(reviewed), experiment.issues),
                ]
                has_more_flags = any(
                    after["is_issue"].sum() > before["is_issue"].sum()
                    for after, before in issue_pairs
                )
                accuracy = experiment.compute_accuracy(cleaned_model)
                results.append([*(accuracy - np.array(baselines)), has_more_flags])
        accuracy_changes, more_flags = np.split(np.array(results), [2], axis=1)
        print_row(
            f"{split}, {kind}",
            len(accuracy_changes),
            *(accuracy_changes < -1).sum(axis=0),
            f"{accuracy_changes.max(axis=1).min():.1f}",
            int(more_flags.sum()),
        )
