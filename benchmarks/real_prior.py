"""Fit the constants of ``noise="any"``, and evaluate them by leave-one-source-out validation."""

from contextlib import suppress
from itertools import islice
from typing import NamedTuple
from unittest.mock import patch

import data
import numpy as np
from cleaning import flip_labels, load_encoded_adult
from measure import print_header, print_row
from real_cases import (
    LabelNoiseCase,
    build_flipped_cases,
    build_rare_error_cases,
    build_real_cases,
    compute_f1,
)
from real_errors import Dataset
from real_flags import DEVELOPMENT_OUTCOME_COUNT, load_outcome_datasets
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from skinfluence._cleaning.class_noise import prior
from skinfluence._cleaning.detector_builder import build_detector_from_state
from skinfluence._cleaning.from_predictions import build_detector_from_predictions

# Heuristic weights of the data sets in the regression, by flip rate or by kind of data set.
FLIP_WEIGHTS = {0.03: 0.15, 0.1: 0.25, 0.4: 0.15}
MANY_CLASS_FLIP_WEIGHTS = {0.03: 0.3, 0.1: 0.5, 0.25: 0.3}
REAL_WEIGHT = 1.0
RARE_ERROR_WEIGHT = 0.3
CLEAN_WEIGHT = 0.5
IMBALANCED_WEIGHT = 0.2
RULE_WEIGHT = 0.3
# On trusted labels, the threshold's flag rate is at most this multiple of cleanlab's.
TRUSTED_FLAG_RATIO = 0.85


class DetectorSample(NamedTuple):
    """A case with the detector that `label_issues` or `find_label_issues` builds for it."""

    case: LabelNoiseCase
    call_name: str
    detector: object

    def compute_scores(self, constants):
        """Return each row's error probability, with `constants` patched into the module `prior`."""
        with patch.multiple(prior, **constants):
            posterior = prior.compute_label_posterior(self.detector.scorers[0].noise_fit, "any")
        return expit(posterior.log_odds)[self.detector.inverse_indices]

    def compute_flags(self, constants):
        return self.compute_scores(constants) > constants["_FLAG_THRESHOLD"]


def build_detector_samples(cases):
    samples = []
    for case in cases:
        # After 40% flips some predictions are no better than chance, and raise ValueError.
        with suppress(ValueError):
            detector = build_detector_from_predictions(case.given_labels, case.proba, "any", None)
            samples.append(DetectorSample(case, "`find_label_issues`", detector))
        if case.X is not None:
            detector = build_detector_from_state(case.explainer._state, "any")
            samples.append(DetectorSample(case, "`label_issues`", detector))
    return samples


def build_clean_cases(flip_rate):
    """Return four standard data sets, with their labels flipped at `flip_rate`."""
    digits, cancer = load_digits(), load_breast_cancer()
    datasets = {
        "digits": (digits.data / 16, digits.target),
        "cancer": (scale(cancer.data), cancer.target),
        "MNIST": data.load_mnist([3, 8]),
        "Adult": [array[:5000] for array in load_encoded_adult()],
    }
    return build_cases_with_flipped_labels(datasets, flip_rate)


def build_many_class_cases(flip_rate):
    """Return data sets of 4 to 50 classes, with their labels flipped at `flip_rate`."""
    pixels, digits = data.load_mnist()
    images, articles = data.load_fashion_mnist()
    topics = ["sci.med", "sci.space", "rec.autos", "misc.forsale", "comp.graphics"]
    posts, post_topics = (array[:1500] for array in data.load_newsgroups(topics))
    datasets = {
        "MNIST": (pixels[::2, ::3], digits[::2]),
        "Fashion": (images[20_000:22_000, ::3], articles[20_000:22_000]),
        "newsgroups": (TfidfVectorizer(min_df=4).fit_transform(posts), post_topics),
        "4 clusters": data.make_gaussian_clusters(1500, 20, 4, spread=2.5),
        "20 clusters": data.make_gaussian_clusters(2000, 48, 20, spread=3),
        "50 clusters": data.make_gaussian_clusters(3000, 64, 50, spread=4.5),
    }
    return build_cases_with_flipped_labels(datasets, flip_rate)


def build_rule_error_cases():
    """Return separable data sets in which the top fifth of one column is labelled as class 0."""
    digits, cancer, wine = load_digits(), load_breast_cancer(), load_wine()
    is_4_or_9 = np.isin(digits.target, [4, 9])
    datasets = {
        "cancer": (scale(cancer.data), cancer.target),
        "wine": (scale(wine.data), wine.target),
        "digits": (digits.data / 16, digits.target),
        "digits 4 and 9": (digits.data[is_4_or_9] / 16, digits.target[is_4_or_9]),
        "MNIST": data.load_mnist([3, 8]),
    }
    rng = np.random.default_rng(0)
    cases = []
    for name, (X, labels) in datasets.items():
        y = np.unique(labels, return_inverse=True)[1]
        high_variance_columns = np.argsort(-X.std(axis=0))[: max(13, X.shape[1] // 8)]
        for column in rng.choice(high_variance_columns, 3, replace=False):
            # The jitter breaks ties among pixel values.
            values = X[:, column] + 1e-6 * rng.random(len(y))
            given_labels = np.where(values > np.quantile(values, 0.8), 0, y)
            cases.append(LabelNoiseCase(Dataset(name, name, X, given_labels, y), 0))
    return [case for case in cases if case.is_wrong.mean() > 0.02]


def build_cases_with_flipped_labels(datasets, flip_rate):
    cases = []
    for name, (X, labels) in datasets.items():
        y = np.unique(labels, return_inverse=True)[1]
        cases.append(
            LabelNoiseCase(Dataset(name, name, X, flip_labels(y, flip_rate, 1, 0)[0], y), 0)
        )
    return cases


def fit_prior_constants(weighted_samples, trusted_samples):
    """Return the fitted constants, keyed by their names in the module `prior`.

    A logistic regression predicts `is_wrong` from `prior.ErrorFeatures`, with each data set's
    weight divided equally among its rows. The flag threshold is the smallest on a grid whose flag
    rate on `trusted_samples` is at most `TRUSTED_FLAG_RATIO` times cleanlab's.
    """
    features, targets, weights = [], [], []
    for sample, weight in weighted_samples:
        matrix = prior.compute_error_features(sample.detector.scorers[0].noise_fit).to_matrix()
        features.append(matrix[sample.detector.inverse_indices])
        targets.append(sample.case.is_wrong)
        weights.append(np.full(len(targets[-1]), 100 * weight / len(targets[-1])))
    model = LogisticRegression(C=1e4, solver="newton-cholesky")
    model.fit(np.vstack(features), np.concatenate(targets), np.concatenate(weights))

    max_rate = TRUSTED_FLAG_RATIO * np.mean(
        [sample.case.cleanlab_flags.mean() for sample in trusted_samples]
    )
    for threshold in np.arange(0.25, 0.5, 0.005):
        constants = {
            "_COEFFICIENTS": model.coef_[0],
            "_INTERCEPT": model.intercept_[0],
            "_FLAG_THRESHOLD": threshold,
        }
        flag_rate = np.mean([sample.compute_flags(constants).mean() for sample in trusted_samples])
        if flag_rate <= max_rate:
            break
    return constants


def report_prior(directory):
    """Print the constants fitted on all development data, and their cross-validated metrics.

    Each development set is scored with constants fitted without its source. The held-out sets are
    scored with the constants fitted on all sources.
    """
    real_samples = build_detector_samples(build_real_cases(directory, "development", 0))
    trusted_samples = build_detector_samples(build_flipped_cases(directory, "development", 0.0, 0))
    weighted_samples = [(sample, REAL_WEIGHT) for sample in real_samples]
    weighted_samples += [
        (sample, RARE_ERROR_WEIGHT)
        for sample in build_detector_samples(build_rare_error_cases(directory))
    ]
    weighted_samples += [
        (sample, CLEAN_WEIGHT) for sample in build_detector_samples(build_clean_cases(0.0))
    ]
    for flip_rate, weight in FLIP_WEIGHTS.items():
        cases = build_flipped_cases(directory, "development", flip_rate, 0)
        cases = [case for case in cases if "TF-IDF" not in case.name] + build_clean_cases(flip_rate)
        weighted_samples += [(sample, weight) for sample in build_detector_samples(cases)]
    for flip_rate, weight in MANY_CLASS_FLIP_WEIGHTS.items():
        weighted_samples += [
            (sample, weight) for sample in build_detector_samples(build_many_class_cases(flip_rate))
        ]
    weighted_samples += [
        (sample, RULE_WEIGHT) for sample in build_detector_samples(build_rule_error_cases())
    ]
    for outcome in islice(load_outcome_datasets(), DEVELOPMENT_OUTCOME_COUNT):
        case = LabelNoiseCase(
            outcome._replace(given_labels=flip_labels(outcome.true_labels, 0.1, 1, 0)[0]), 0
        )
        weighted_samples += [
            (sample, IMBALANCED_WEIGHT) for sample in build_detector_samples([case])
        ]

    def fit_without_source(source):
        return fit_prior_constants(
            [
                (sample, weight)
                for sample, weight in weighted_samples
                if sample.case.source != source
            ],
            [sample for sample in trusted_samples if sample.case.source != source],
        )

    all_constants = fit_without_source(None)
    print({name: np.round(value, 3).tolist() for name, value in all_constants.items()}, "\n")
    constants_by_source = {
        source: fit_without_source(source)
        for source in {sample.case.source for sample in real_samples}
    }

    def compute_flags(sample):
        return sample.compute_flags(constants_by_source.get(sample.case.source, all_constants))

    real_samples += build_detector_samples(build_real_cases(directory, "held out"))
    trusted_samples += build_detector_samples(build_flipped_cases(directory, "held out", 0.0))
    print_header(
        "Each source left out",
        "Sets",
        "F1",
        "F1, cleanlab",
        "Trusted labels flagged",
        "Trusted labels flagged, cleanlab",
    )
    for call_name in ("`label_issues`", "`find_label_issues`"):
        noisy_samples, clean_samples = (
            [sample for sample in samples if sample.call_name == call_name]
            for samples in (real_samples, trusted_samples)
        )
        noisy_cases = [sample.case for sample in noisy_samples]
        f1_scores = [
            compute_f1(sample.case.is_wrong, compute_flags(sample)) for sample in noisy_samples
        ]
        print_row(
            call_name,
            len(noisy_samples),
            np.mean(f1_scores),
            np.mean([compute_f1(case.is_wrong, case.cleanlab_flags) for case in noisy_cases]),
            f"{np.mean([compute_flags(sample).mean() for sample in clean_samples]):.1%}",
            f"{np.mean([sample.case.cleanlab_flags.mean() for sample in clean_samples]):.1%}",
        )
