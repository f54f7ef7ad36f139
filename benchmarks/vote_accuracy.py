"""The accuracy of `aggregate_labels`: its consensus, its annotators, and what they lead to."""

import numpy as np
import pandas as pd
import vote_peers
from measure import print_header, print_row
from sklearn.base import clone
from sklearn.metrics import log_loss
from vote_sets import HELD_OUT_NAMES, load_real_sets, simulate_sets

from skinfluence import aggregate_labels

SEEDS = (200, 201, 202)
# The true accuracy of an annotator with fewer votes is mostly noise.
MIN_RANKED_VOTE_COUNT = 5


def print_table(table, digits=1):
    table = table.reset_index()
    print_header(*table.columns)
    for row in table.itertuples(index=False):
        print_row(*(f"{cell:.{digits}f}" if isinstance(cell, float) else cell for cell in row))
    print()


def get_display_name(vote_set):
    return vote_set.name + (", held out" if vote_set.name in HELD_OUT_NAMES else "")


def compute_accuracy(labels, true_labels):
    return 100 * np.mean(np.asarray(labels) == true_labels)


def compute_true_annotator_accuracy(vote_set):
    votes = vote_set.votes
    is_correct = votes["label"] == vote_set.true_labels[votes["item"]]
    return is_correct.groupby(votes["annotator"]).agg(["mean", "size"])


def report_consensus(directory):
    real = _evaluate_sets(load_real_sets(directory), SEEDS)
    tfidf_sets = [s for s in load_real_sets(directory, "TF-IDF") if s.name != "songs"]
    tfidf = _evaluate_sets(tfidf_sets, SEEDS[:1])
    simulated = _evaluate_sets(simulate_sets(directory, SEEDS[0]), SEEDS[:1])
    accuracy_names = ["Majority", "Dawid–Skene", "CROWDLAB", "Ours, no X", "Ours"]
    print_table(real[accuracy_names].droplevel("Kind"))
    results = pd.concat(
        {"real": real, "real, TF-IDF": tfidf, "simulated": simulated}, names=["Data"]
    )
    peers = results[accuracy_names[:3]]
    margins = pd.DataFrame(
        {
            "Over majority": results["Ours"] - peers["Majority"],
            "Over CROWDLAB": results["Ours"] - peers["CROWDLAB"],
            "Over best peer": results["Ours"] - peers.max(axis=1),
            "No X, over best peer without X": results["Ours, no X"] - peers.iloc[:, :2].max(axis=1),
        }
    ).groupby(["Data", "Kind"], sort=False)
    print_table(margins.mean().join(margins.min().iloc[:, 2:].add_prefix("Worst: ")))
    by_set = pd.concat([real, simulated]).groupby("Set", sort=False).mean()
    print_table(by_set.filter(regex="^(Spearman|Within)"), digits=2)
    print_table(by_set.filter(like="Overconfidence"))


def _evaluate_sets(vote_sets, seeds):
    """Return the mean results over `seeds`, by set and number of votes per item."""
    records = []
    for vote_set in vote_sets:
        model = vote_peers.tune_model(vote_set)
        for votes_per_item, sample in vote_set.iter_samples(seeds):
            key = {
                "Kind": sample.kind,
                "Set": get_display_name(sample),
                "Votes": str(votes_per_item),
            }
            records.append(key | _evaluate_sample(sample, model))
    return pd.DataFrame(records).groupby(["Kind", "Set", "Votes"], sort=False).mean()


def _evaluate_sample(sample, model):
    result = aggregate_labels(sample.votes, sample.X)
    methods = {
        "Majority": vote_peers.compute_majority_vote(sample),
        "Dawid–Skene": vote_peers.run_dawid_skene(sample),
        "CROWDLAB": vote_peers.run_crowdlab(sample, model),
        "Ours, no X": _convert_result(aggregate_labels(sample.votes)),
        "Ours": _convert_result(result),
    }
    true_accuracy = compute_true_annotator_accuracy(sample)
    true_accuracy = true_accuracy.loc[true_accuracy["size"] >= MIN_RANKED_VOTE_COUNT, "mean"]
    record = {}
    for name, (labels, confidence, annotator_quality) in methods.items():
        record[name] = compute_accuracy(labels, sample.true_labels)
        record[f"Overconfidence: {name}"] = 100 * confidence.mean() - record[name]
        if annotator_quality is not None:
            record[f"Spearman: {name}"] = true_accuracy.corr(annotator_quality, "spearman")
    annotators = result.annotators.loc[true_accuracy.index]
    errors = (annotators["accuracy"] - true_accuracy).abs()
    record["Within 2 standard errors"] = (errors < 2 * annotators["accuracy_std"]).mean()
    return record


def _convert_result(result):
    labels = result.labels
    return vote_peers.Consensus(
        labels["label"], labels["probability"], result.annotators["accuracy"]
    )


def report_next_vote_gain(directory):
    """Start from one vote per item, and add a second for the first quarter of each order."""
    records = []
    for vote_set in load_real_sets(directory):
        model = vote_peers.tune_model(vote_set)
        X, y = vote_set.X, vote_set.true_labels
        for seed in SEEDS:
            votes = vote_set.votes.sample(frac=1, random_state=seed)
            vote_ranks = votes.groupby("item").cumcount()
            sample = vote_set._replace(votes=votes[vote_ranks == 0])
            before = aggregate_labels(sample.votes, X).labels
            orders = {
                "Random": np.random.default_rng(seed).permutation(len(y)),
                "ActiveLab": vote_peers.compute_activelab_order(sample, model),
                "Ours": before["review_order"].to_numpy(),
            }
            record = {"Set": get_display_name(vote_set)}
            record["Before"] = compute_accuracy(before["label"], y)
            for name, order in orders.items():
                is_kept = vote_ranks <= (order[votes["item"]] < len(y) / 4)
                after = aggregate_labels(votes[is_kept], X).labels
                record[name] = compute_accuracy(after["label"], y) - record["Before"]
            records.append(record)
    print_table(_summarize_by_set(records))


def report_expert_gain(directory):
    """Review 100 random items at 3 votes per item, and evaluate the other items."""
    records = []
    for vote_set in load_real_sets(directory):
        y = vote_set.true_labels
        for seed in SEEDS:
            sample = vote_set.sample_votes(3, seed)
            reviewed = pd.Series(y).sample(100, random_state=seed)
            true_accuracy = compute_true_annotator_accuracy(sample)
            record = {"Set": get_display_name(vote_set)}
            for name, labels in {"before": None, "after": reviewed}.items():
                result = aggregate_labels(sample.votes, sample.X, reviewed=labels)
                others = result.labels.drop(reviewed.index)
                accuracy = compute_accuracy(others["label"], y[others.index])
                errors = (result.annotators["accuracy"] - true_accuracy["mean"]).abs()
                record[f"Accuracy {name}"] = accuracy
                record[f"Calibration error {name}"] = abs(
                    100 * others["probability"].mean() - accuracy
                )
                record[f"Annotator error {name}"] = 100 * np.average(
                    errors, weights=true_accuracy["size"]
                )
            records.append(record)
    table = _summarize_by_set(records)
    print_table(table[table.columns[[0, 3, 1, 4, 2, 5]]])


def report_trained_models(directory):
    """Train on 70% of the items at 3 votes per item, and test on the others' true labels."""
    records = []
    for vote_set in load_real_sets(directory):
        model = vote_peers.tune_model(vote_set)
        for seed in SEEDS:
            is_train = np.random.default_rng(seed).random(len(vote_set.true_labels)) < 0.7
            sample = vote_set.sample_votes(3, seed).select_items(is_train)
            X, (labels, proba, _) = sample.X, aggregate_labels(sample.votes, sample.X).values()
            training_sets = {
                "Majority": (X, vote_peers.compute_majority_vote(sample).labels, None),
                "Weighted consensus": (X, labels["label"], labels["probability"]),
                "All probabilities": (
                    np.tile(X, (proba.shape[1], 1)),
                    proba.columns.repeat(len(X)),
                    proba.to_numpy().ravel(order="F"),
                ),
                "True labels": (X, sample.true_labels, None),
            }
            X_test, y_test = vote_set.X[~is_train], vote_set.true_labels[~is_train]
            accuracies, losses = {"Set": get_display_name(vote_set)}, {}
            for name, arguments in training_sets.items():
                fitted_model = clone(model).fit(*arguments)
                accuracies[name] = 100 * fitted_model.score(X_test, y_test)
                test_proba = np.full((len(y_test), vote_set.true_labels.max() + 1), 1e-9)
                test_proba[:, fitted_model.classes_] = fitted_model.predict_proba(X_test)
                losses[f"Log loss: {name}"] = log_loss(
                    y_test, test_proba, labels=range(test_proba.shape[1])
                )
            records.append(accuracies | losses)
    table = _summarize_by_set(records)
    print_table(table.iloc[:, :4])
    print_table(table.iloc[-1:, 4:], digits=3)


def _summarize_by_set(records):
    table = pd.DataFrame(records).groupby("Set", sort=False).mean()
    table.loc["mean"] = table.mean()
    return table
