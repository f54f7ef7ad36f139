"""Run time of label issue detection, compared with cleanlab."""

import tracemalloc
from functools import partial

import data
import numpy as np
from cleaning import MODEL, flip_labels, load_encoded_adult
from cleanlab import filter as cleanlab
from measure import measure_call, print_header, print_row
from scipy.special import softmax
from scipy.stats import gmean
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

from skinfluence import InfluenceExplainer, find_label_issues


def load_scaled_dataset(loader):
    X, y = data.select_classes_and_shuffle(*loader(return_X_y=True), None)
    return scale(X), y


def load_first_rows(row_count, loader, *args):
    return [array[:row_count] for array in loader(*args)]


def load_newsgroups_tfidf(row_count, topics=None):
    documents, y = load_first_rows(row_count, data.load_newsgroups, topics)
    return TfidfVectorizer(min_df=2).fit_transform(documents), y


# The library was profiled on these data sets, and not on HELD_OUT_DATASETS.
DEVELOPMENT_DATASETS = {
    "breast cancer": partial(load_scaled_dataset, load_breast_cancer),
    "digits": partial(load_scaled_dataset, load_digits),
    "MNIST 3 and 8": partial(data.load_mnist, [3, 8]),
    "MNIST": partial(load_first_rows, 3000, data.load_mnist),
    "Adult, sparse": load_encoded_adult,
    "TF-IDF, 2 topics": partial(load_newsgroups_tfidf, 2000, ["sci.med", "sci.space"]),
    "TF-IDF, 20 topics": partial(load_newsgroups_tfidf, 3000),
    "clusters": partial(data.make_gaussian_clusters, 5000, 128, 100, 5.0),
}
HELD_OUT_DATASETS = {
    "wine": partial(load_scaled_dataset, load_wine),
    "Fashion-MNIST shirts": partial(load_first_rows, 4000, data.load_fashion_mnist, [0, 6]),
    "Fashion-MNIST": partial(load_first_rows, 2000, data.load_fashion_mnist),
    "Gaussian columns": partial(data.make_logistic_dataset, 50_000),
    "TF-IDF, 3 topics": partial(
        load_newsgroups_tfidf, 2000, ["rec.autos", "sci.crypt", "misc.forsale"]
    ),
    "narrow clusters": partial(data.make_gaussian_clusters, 6000, 32, 300, 6.0),
}


def get_issue_flags(issues):
    return issues.sort_index()["is_issue"].to_numpy()


def compute_cleanlab_flags(X, y):
    proba = cross_val_predict(MODEL, X, y, method="predict_proba")
    return cleanlab.find_label_issues(y, proba, n_jobs=1)


def load_with_flipped_labels(loader):
    """Return X, class indices of which 10% are flipped, and the flip mask."""
    X, y = loader()
    return X, *flip_labels(np.unique(y, return_inverse=True)[1], 0.1, 1, 0)


def report_speed_from_features(title, dataset_loaders):
    """Print a row per data set, and return the ratios of skinfluence's time to cleanlab's."""
    print_header(
        title, "Classes", "`fit`", "`label_issues`", "cleanlab", "Ratio", "F1", "F1, cleanlab"
    )
    ratios = []
    for name, loader in dataset_loaders.items():
        X, y, is_wrong = load_with_flipped_labels(loader)
        fit_measurement = measure_call(partial(InfluenceExplainer(MODEL).fit, X, y), 1.0)
        issues_measurement = measure_call(fit_measurement.result.label_issues, 1.0)
        peer_measurement = measure_call(partial(compute_cleanlab_flags, X, y), 1.0)
        ratios.append(
            (fit_measurement.seconds + issues_measurement.seconds) / peer_measurement.seconds
        )
        print_row(
            "{}, {:,} × {:,}".format(name, *X.shape),
            y.max() + 1,
            *(
                measurement.seconds
                for measurement in (fit_measurement, issues_measurement, peer_measurement)
            ),
            ratios[-1],
            f1_score(is_wrong, get_issue_flags(issues_measurement.result)),
            f1_score(is_wrong, peer_measurement.result),
        )
    print(f"\nGeometric mean {gmean(ratios):.2f}, worst {max(ratios):.2f}.\n")
    return ratios


def simulate_predictions(row_count, class_count, dtype):
    """Return noisy labels, an accurate model's simulated probabilities, and the flip mask."""
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    logits = 2 * rng.standard_normal((row_count, class_count), dtype)
    logits[np.arange(row_count), y] += 9
    noisy_labels, is_wrong = flip_labels(y, 0.1, 1, 1)
    return noisy_labels, softmax(logits, axis=1), is_wrong


def measure_peak_bytes(function):
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def report_speed_from_probabilities():
    """Compare both libraries' `find_label_issues` on the same simulated probabilities."""
    print_header(
        "Probabilities",
        "Seconds",
        "cleanlab, seconds",
        "Ratio",
        "Memory / input",
        "F1",
        "F1, cleanlab",
    )
    for shape in [(20_000, 200), (50_000, 1000)]:
        for dtype in ("float64", "float32"):
            y, proba, is_wrong = simulate_predictions(*shape, dtype)
            find_issues = partial(find_label_issues, y, proba)
            measurement = measure_call(find_issues, 1.0)
            peer_measurement = measure_call(
                partial(cleanlab.find_label_issues, y, proba, n_jobs=1), 1.0
            )
            print_row(
                "{:,} × {:,}, {}".format(*shape, dtype),
                measurement.seconds,
                peer_measurement.seconds,
                measurement.seconds / peer_measurement.seconds,
                measure_peak_bytes(find_issues) / proba.nbytes,
                f1_score(is_wrong, get_issue_flags(measurement.result)),
                f1_score(is_wrong, peer_measurement.result),
            )


def report_cleaning_speed():
    ratios = report_speed_from_features("Development", DEVELOPMENT_DATASETS)
    ratios += report_speed_from_features("Held out", HELD_OUT_DATASETS)
    print(f"Geometric mean of all data sets {gmean(ratios):.2f}.\n")
    report_speed_from_probabilities()
