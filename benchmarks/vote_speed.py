"""The time and memory of `aggregate_labels`."""

from functools import partial

import numpy as np
import pandas as pd
import vote_peers
from measure import measure_call, print_header, print_row
from scipy.stats import gmean
from vote_accuracy import SEEDS
from vote_sets import load_real_sets

from skinfluence import aggregate_labels


def report_speed(directory):
    """Time CROWDLAB with five-fold cross-validation, without the search for its C."""
    print_header(
        "Set", "Features", "CROWDLAB, s", "Ours, s", "Speedup", "Dawid–Skene, s", "Ours, no X, s"
    )
    speedups = []
    for text_features in ("MiniLM", "TF-IDF"):
        for vote_set in load_real_sets(directory, text_features):
            if vote_set.name == "songs" and text_features == "TF-IDF":
                continue
            calls = [
                partial(vote_peers.run_crowdlab, vote_set, vote_peers.tune_model(vote_set)),
                partial(aggregate_labels, vote_set.votes, vote_set.X),
                partial(vote_peers.run_dawid_skene, vote_set),
                partial(aggregate_labels, vote_set.votes),
            ]
            seconds = [measure_call(call).seconds for call in calls]
            speedups.append(seconds[0] / seconds[1])
            features = "audio" if vote_set.name == "songs" else text_features
            print_row(vote_set.name, features, *seconds[:2], speedups[-1], *seconds[2:])
    print(f"\nSpeedup: geometric mean {gmean(speedups):.1f}, worst {min(speedups):.1f}")


def report_scaling(directory):
    """Time simulated votes by 10,000 annotators, in a long table."""
    print_header("Votes", "Items", "Classes", "Features", "Seconds", "MiB")
    for item_count, votes_per_item, class_count, feature_count in [
        (20_000, 5, 10, 0),
        (200_000, 5, 2, 0),
        (200_000, 5, 10, 0),
        (200_000, 5, 10, 50),
        (500_000, 2, 5, 0),
        (200_000, 5, 100, 0),
    ]:
        votes, X = _simulate_votes(item_count, votes_per_item, class_count, feature_count)
        measurement = measure_call(partial(aggregate_labels, votes, X))
        counts = len(votes), item_count, class_count, feature_count
        print_row(*(f"{count:,}" for count in counts), measurement.seconds, measurement.memory_mib)


def _simulate_votes(item_count, votes_per_item, class_count, feature_count, annotator_count=10_000):
    rng = np.random.default_rng(SEEDS[0])
    y = rng.integers(class_count, size=item_count)
    items = np.repeat(np.arange(item_count), votes_per_item)
    offsets = rng.integers(1, 1000, (item_count, votes_per_item)).cumsum(axis=1).ravel()
    annotators = (rng.integers(annotator_count, size=item_count)[items] + offsets) % annotator_count
    is_wrong = rng.random(len(items)) > rng.uniform(0.4, 0.95, annotator_count)[annotators]
    labels = (y[items] + is_wrong * rng.integers(1, class_count, len(items))) % class_count
    centres = rng.normal(0, 0.3, (class_count, feature_count))
    X = centres[y] + rng.normal(size=(item_count, feature_count)) if feature_count else None
    return pd.DataFrame({"item": items, "annotator": annotators, "label": labels}), X
