"""The value of `annotators=` on real label errors, where each row has one annotator's label.

`real_errors.py` credits the data. Each item's label is one of its votes, drawn with the seed.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from cleaning import MODEL
from measure import print_header, print_row
from real_cases import SEEDS
from real_errors import Dataset
from real_review import ReviewExperiment
from scipy.special import logit
from sklearn.metrics import average_precision_score
from sklearn.model_selection import train_test_split
from vote_sets import HELD_OUT_NAMES, load_real_sets

from skinfluence import CleanedModel, InfluenceExplainer

REVIEW_COUNT = 50


class AnnotatedDataset(NamedTuple):
    dataset: Dataset
    annotators: np.ndarray


def load_annotated_datasets(directory, split, seed):
    """Yield the data sets of `split`; each text set as MiniLM embeddings, and as TF-IDF."""
    for text_features in ("MiniLM", "TF-IDF"):
        for vote_set in load_real_sets(directory, text_features):
            is_in_split = (vote_set.name in HELD_OUT_NAMES) == (split == "held out")
            if is_in_split and (vote_set.name, text_features) != ("songs", "TF-IDF"):
                votes = vote_set.sample_votes(1, seed).votes.sort_values("item")
                name = (
                    vote_set.name
                    if vote_set.name == "songs"
                    else f"{vote_set.name}, {text_features}"
                )
                dataset = Dataset(
                    name, vote_set.name, vote_set.X, votes["label"].to_numpy(), vote_set.true_labels
                )
                yield AnnotatedDataset(dataset, votes["annotator"].to_numpy())


def add_mean_log_odds(scores, annotators):
    """Return the baseline: with x = logit(score), ``x + 2 Σ (x_j − mean x) / (n_a + 9)``.

    The sum is over the other rows of the row's annotator, who has n_a rows.
    """
    log_odds = pd.Series(logit(np.clip(scores, 1e-12, 1 - 1e-12)))
    deviations = log_odds - log_odds.mean()
    by_annotator = deviations.groupby(annotators)
    other_sums = by_annotator.transform("sum") - deviations
    return log_odds + 2 * other_sums / (by_annotator.transform("size") + 9)


def select_reviewed_labels(issues, true_labels):
    row_indices = issues.nsmallest(REVIEW_COUNT, "review_order").index
    return pd.Series(true_labels[row_indices], row_indices)


def measure_average_precision(dataset, annotators, seed):
    """Return the average precision of each ranking of the wrong labels, by its name."""
    explainer = InfluenceExplainer(MODEL).fit(dataset.X, dataset.given_labels)
    random_ids = np.random.default_rng(seed).permutation(annotators)
    tables = {
        "No ids": explainer.label_issues(),
        "Ids": explainer.label_issues(annotators=annotators),
        "Random ids": explainer.label_issues(annotators=random_ids),
    }
    for name, ids, issues in (
        ("Reviewed, no ids", None, tables["No ids"]),
        ("Reviewed, ids", annotators, tables["Ids"]),
    ):
        reviewed = select_reviewed_labels(issues, dataset.true_labels)
        tables[name] = explainer.label_issues(reviewed, annotators=ids)
    scores = {name: issues["score"].sort_index() for name, issues in tables.items()}
    scores["Mean log-odds"] = add_mean_log_odds(scores["No ids"], annotators)
    is_wrong = dataset.given_labels != dataset.true_labels
    return {name: average_precision_score(is_wrong, values) for name, values in scores.items()}


def measure_accuracy(dataset, annotators, seed):
    """Return the test accuracy of each way to train, by its name.

    With ids, the reviewed rows follow the review order with ids. "Pasted" writes the reviewed
    labels into y, without cleaning.
    """
    experiment = ReviewExperiment(dataset, seed)
    # This repeats the split of `experiment`.
    annotators = train_test_split(annotators, random_state=seed, stratify=dataset.given_labels)[0]
    models = {"As given": experiment.explainer}
    for suffix, ids in (("no ids", None), ("ids", annotators)):
        issues = experiment.explainer.label_issues(annotators=ids)
        reviewed = select_reviewed_labels(issues, experiment.true_labels)
        models[f"Pasted, {suffix}"] = experiment.fit_with_overwritten_labels(
            experiment.model, reviewed
        )
        for prefix, labels in (("Cleaned", None), ("Reviewed", reviewed)):
            models[f"{prefix}, {suffix}"] = CleanedModel(experiment.model).fit(
                experiment.X, experiment.given_labels, reviewed=labels, annotators=ids
            )
    return {name: experiment.compute_accuracy(model) for name, model in models.items()}


def print_results(title, runs, baseline_by_column, decimals):
    """Print each data set's mean of `runs`, and each column's changes from its baseline column."""
    columns = list(baseline_by_column)
    means = runs.groupby("name", sort=False)[columns].mean()
    means.loc["**mean**"] = means.mean()
    print_header(title, *columns)
    for name, values in means.iterrows():
        print_row(name, *(f"{value:.{decimals}f}" for value in values))
    baselines = baseline_by_column.values()
    print_row("Baseline", *(baseline or "" for baseline in baselines))
    for name, statistic in (("Mean", np.mean), ("Worst run's", np.min), ("Best run's", np.max)):
        cells = [
            f"{statistic(runs[column] - runs[baseline]):+.{decimals}f}" if baseline else ""
            for column, baseline in baseline_by_column.items()
        ]
        print_row(f"{name} change", *cells)
    print()


def report_annotator_ids(directory, splits=("development", "held out"), seeds=SEEDS):
    """Print the average precision of `label_issues`, and the accuracy of `CleanedModel`."""
    for split in splits:
        precisions, accuracies = [], []
        for seed in seeds:
            for dataset, annotators in load_annotated_datasets(directory, split, seed):
                record = {"name": dataset.name}
                precisions.append(record | measure_average_precision(dataset, annotators, seed))
                accuracies.append(record | measure_accuracy(dataset, annotators, seed))
        precision_baselines = {
            "No ids": None,
            "Mean log-odds": "No ids",
            "Ids": "No ids",
            "Random ids": "No ids",
            "Reviewed, no ids": None,
            "Reviewed, ids": "Reviewed, no ids",
        }
        print_results(
            f"Average precision, {split}", pd.DataFrame(precisions), precision_baselines, 3
        )
        accuracy_baselines = {
            "As given": None,
            "Cleaned, no ids": "As given",
            "Cleaned, ids": "Cleaned, no ids",
            "Pasted, no ids": None,
            "Reviewed, no ids": "Pasted, no ids",
            "Pasted, ids": None,
            "Reviewed, ids": "Pasted, ids",
        }
        print_results(f"Accuracy, {split}", pd.DataFrame(accuracies), accuracy_baselines, 1)
