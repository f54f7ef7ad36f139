"""Print how long the widget takes on 100,000 rows. This is a measurement, and not a test."""

import tempfile
import time
from pathlib import Path

import numpy as np
from reviewing import click_button, make_noisy_classification, submit_true_labels

from skinfluence import ReviewWidget

N_ROWS = 100_000
N_CLICKS = 40


def print_review_timings(name, y, predictions, X, submit_label):
    with tempfile.TemporaryDirectory() as log_directory:
        timestamps = [time.perf_counter()]
        review = ReviewWidget.from_predictions(
            y, predictions, X, path=Path(log_directory, "v.jsonl")
        )
        timestamps.append(time.perf_counter())
        screen_timestamps = []
        review.widget.observe(lambda _: screen_timestamps.append(time.perf_counter()), "screen")
        for _ in range(N_CLICKS):
            submit_label(review)
            timestamps.append(time.perf_counter())
    startup_seconds, *click_seconds = np.diff(timestamps)
    screen_seconds = np.subtract(screen_timestamps, timestamps[1:-1])
    print(
        f"{name}: start {startup_seconds:.1f} s, click {np.median(click_seconds):.2f} s, "
        f"next row {np.median(screen_seconds):.3f} s, max {max(screen_seconds):.3f} s"
    )


if __name__ == "__main__":
    for n_classes in (2, 10, 100):
        X, y, proba, y_true = make_noisy_classification(N_ROWS, n_classes)
        print_review_timings(
            f"{n_classes} classes",
            y,
            proba,
            X,
            lambda review, y_true=y_true: submit_true_labels(review, y_true, 1),
        )
    predicted, noise = np.random.default_rng(0).normal(size=(2, N_ROWS))
    print_review_timings(
        "numeric", predicted + noise / 3, predicted, X, lambda review: click_button(review, "Keep")
    )
