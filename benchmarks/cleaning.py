"""Detection of randomly flipped labels, compared with cleanlab, and `smallest_flip`."""

from functools import partial

import data
import numpy as np
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from measure import measure_call, print_header, print_row
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, log_loss
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

from skinfluence import InfluenceExplainer

MODEL = LogisticRegression(max_iter=1000)


def iter_datasets():
    X, y = data.select_classes_and_shuffle(*load_breast_cancer(return_X_y=True), None)
    yield "breast cancer", scale(X), y
    X, y = data.select_classes_and_shuffle(*load_digits(return_X_y=True), None)
    yield "digits", X / 16, y
    for class_pair in ([1, 7], [3, 8], [5, 6]):
        yield "MNIST {} and {}".format(*class_pair), *data.load_mnist(class_pair)
    yield "Adult", *load_encoded_adult()
    for class_pair in (["sci.med", "sci.space"], ["rec.autos", "rec.motorcycles"]):
        documents, topics = data.load_newsgroups(class_pair)
        yield " and ".join(class_pair), TfidfVectorizer().fit_transform(documents), topics


def load_encoded_adult():
    frame, income = data.load_adult_census()
    return data.make_adult_encoder().fit_transform(frame), np.unique(income, return_inverse=True)[1]


def flip_labels(y, flip_rate, class_zero_bias, seed):
    """Replace an expected fraction `flip_rate` of the labels by another class, drawn uniformly.

    Labels of class 0 are flipped `class_zero_bias` times as often as the others. Return the noisy
    labels and the boolean mask of the flipped rows.
    """
    rng, relative_rate = np.random.default_rng(seed), np.where(y == 0, class_zero_bias, 1.0)
    is_flipped, class_count = (
        rng.random(len(y)) < flip_rate * relative_rate / relative_rate.mean(),
        y.max() + 1,
    )
    return (y + is_flipped * rng.integers(1, class_count, len(y))) % class_count, is_flipped


def compute_cleanlab_scores_and_flags(X, y, C=1.0):
    """Return cleanlab's ranking scores (higher is more suspicious) and its boolean issue mask."""
    proba = cross_val_predict(clone(MODEL).set_params(C=C), X, y, method="predict_proba")
    return -get_label_quality_scores(y, proba), find_label_issues(y, proba, n_jobs=1)


def select_C_by_cross_validation(X, y):
    """Select cleanlab's C by five-fold log loss, since `label_issues` tunes its own penalty."""

    def compute_loss(C):
        # A scorer would return NaN for a fold that lacks a rare class.
        proba = cross_val_predict(clone(MODEL).set_params(C=C), X, y, method="predict_proba")
        return log_loss(y, proba)

    return min([0.001, 0.01, 0.1, 1, 10, 100], key=compute_loss)


def extract_ranks_and_flags(issues):
    """Return ranking scores and the boolean issue mask of the table `issues`, in row order.

    The scores are negated ranks, because the "score" column has ties where it rounds to 1.
    """
    return -np.argsort(issues["position"].to_numpy()), issues.sort_index()["is_issue"].to_numpy()


def compute_average_precision_and_f1(is_wrong, score, is_flagged):
    return average_precision_score(is_wrong, score), f1_score(is_wrong, is_flagged)


def run_label_noise_trial(X, y, flip_rate, class_zero_bias, seed):
    """Flip labels and detect them with skinfluence and cleanlab.

    Return the average precision of each library, the F1 of each, and the sum of skinfluence's
    scores divided by the number of flipped labels.
    """
    noisy_labels, is_wrong = flip_labels(y, flip_rate, class_zero_bias, seed)
    issues = InfluenceExplainer(MODEL).fit(X, noisy_labels).label_issues()
    C = select_C_by_cross_validation(X, noisy_labels)
    results = (
        extract_ranks_and_flags(issues),
        compute_cleanlab_scores_and_flags(X, noisy_labels, C),
    )
    metrics = [compute_average_precision_and_f1(is_wrong, *result) for result in results]
    return [*np.transpose(metrics).ravel(), issues["score"].sum() / is_wrong.sum()]


def report_flipped_label_detection():
    """Print detection metrics for random label flips on the development data sets."""
    datasets = {name: (X, np.unique(y, return_inverse=True)[1]) for name, X, y in iter_datasets()}
    print_header("Flipped", "AP", "AP, cleanlab", "F1", "F1, cleanlab", "Sum of scores / wrong")
    for flip_rate in (0.05, 0.1, 0.2):
        trials = [
            run_label_noise_trial(X, y, flip_rate, class_zero_bias, seed)
            for X, y in datasets.values()
            for seed, class_zero_bias in enumerate((1, 3))
        ]
        print_row(f"{flip_rate:.0%}", *np.mean(trials, axis=0))
    X, y = datasets["Adult"]
    flag_rate = InfluenceExplainer(MODEL).fit(X, y).label_issues()["is_issue"].mean()
    cleanlab_rate = compute_cleanlab_scores_and_flags(X, y)[1].mean()
    print(f"\nFlagged on unmodified Adult: {flag_rate:.2%}; by cleanlab: {cleanlab_rate:.2%}.")


def report_smallest_flips():
    """Print the number of training rows whose removal flips a test prediction.

    The baseline is the shortest prefix of the first-order ranking that flips the prediction,
    found by bisection with refits over at most 10% of the rows.
    """
    print_header(
        "Adult test row, logit", "Rows, `smallest_flip`", "Seconds", "Rows, first-order ranking"
    )
    X, y = load_encoded_adult()
    X_train, y_train = X[100:], y[100:]
    explainer = InfluenceExplainer(MODEL, method="first_order").fit(X_train, y_train)
    reference_model = LogisticRegression(solver="newton-cholesky", tol=1e-10, warm_start=True)
    logits = explainer.decision_function(X[:100])
    for test_index in np.argsort(np.abs(logits))[[2, 10, 20, 35, 50, 70]]:
        test_row, logit = X[[test_index]], logits[test_index]
        measurement = measure_call(partial(explainer.smallest_flip, test_row), 0)
        order = np.argsort(np.sign(logit) * explainer.explain_prediction(test_row)[0])
        low, high = 0, len(order) // 10 + 1
        while high - low > 1:
            middle = (low + high) // 2
            reference_model.fit(X_train[order[middle:]], y_train[order[middle:]])
            is_flipped = reference_model.decision_function(test_row)[0] * logit < 0
            low, high = (low, middle) if is_flipped else (middle, high)
        flip_size = len(measurement.result.rows) if measurement.result.found else "none"
        prefix_size = high if high <= len(order) // 10 else "none"
        print_row(f"{logit:+.2f}", flip_size, measurement.seconds, prefix_size)
