"""Label issue detection compared with cleanlab, on injected noise and on correct labels.

`real_labels.py` covers the data sets with real label errors.
"""

import argparse
import warnings

import data
import numpy as np
import sweep
from cleaning import (
    MODEL,
    compute_average_precision_and_f1,
    compute_cleanlab_scores_and_flags,
    extract_ranks_and_flags,
    flip_labels,
    select_C_by_cross_validation,
)
from cleanlab.classification import CleanLearning
from cleanlab.filter import find_label_issues as find_cleanlab_issues
from measure import print_header, print_row
from scipy.special import expit
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import PoissonRegressor, Ridge
from sklearn.metrics import f1_score, log_loss
from sklearn.model_selection import cross_val_predict
from threadpoolctl import threadpool_limits

from skinfluence import CleanedModel, InfluenceExplainer, find_label_issues

# Smaller seeds were used to develop the method.
SEEDS = (100, 101, 102)


def encode_labels(X, y):
    return X, np.unique(y, return_inverse=True)[1]


def make_uniform_noise_sampler(X, y, flip_rate, class_zero_bias=1):
    return lambda seed: (X, flip_labels(y, flip_rate, class_zero_bias, seed)[0], y)


def make_pair_noise_sampler(X, y, flip_rate, class_mapping):
    """Return a sampler that relabels class k as `class_mapping[k]` at the rate `flip_rate`."""
    return lambda seed: (
        X,
        np.where(flip_labels(y, flip_rate, 1, seed)[1], np.array(class_mapping)[y], y),
        y,
    )


def make_low_margin_noise_sampler(X, y):
    """Return a sampler that relabels the lowest-margin 10% of rows as the likeliest other class."""
    proba, row_indices = clone(MODEL).fit(X, y).predict_proba(X), np.arange(len(y))
    label_proba, proba[row_indices, y] = proba[row_indices, y].copy(), 0
    margin = label_proba - proba.max(axis=1)
    return lambda seed: (X, np.where(margin < np.quantile(margin, 0.1), proba.argmax(1), y), y)


def iter_noise_samplers():
    """Yield a name and a sampler, which maps a seed to X, given labels and true labels."""
    fashion, (pixels, digit_labels) = (
        data.load_fashion_mnist(subset="t10k"),
        load_digits(return_X_y=True),
    )
    X, y = fashion[0][:2500, ::3], fashion[1][:2500].astype(int)
    yield "Fashion, 10% at random", make_uniform_noise_sampler(X, y, 0.1)
    yield (
        "Fashion, 20% to a similar class",
        make_pair_noise_sampler(X, y, 0.2, [6, 3, 4, 0, 2, 7, 0, 9, 6, 7]),
    )
    yield (
        "MNIST 4 and 9, 15%, most in one",
        make_uniform_noise_sampler(*encode_labels(*data.load_mnist([4, 9])), 0.15, 3),
    )
    yield (
        "MNIST 2 and 7, ambiguous rows",
        make_low_margin_noise_sampler(*encode_labels(*data.load_mnist([2, 7]))),
    )
    X, y = data.load_mnist()
    is_kept = (y != 0) | (np.arange(len(y)) % 3 == 0)
    yield (
        "MNIST, 4% zeros, 2% at random",
        make_uniform_noise_sampler(X[is_kept, ::3], 1 * (y[is_kept] == 0), 0.02),
    )
    posts, topics = data.load_newsgroups(["rec.sport.baseball", "rec.sport.hockey"])
    yield (
        "2 newsgroups, 10% at random",
        make_uniform_noise_sampler(
            *encode_labels(TfidfVectorizer().fit_transform(posts), topics), 0.1
        ),
    )
    X, y = data.make_gaussian_clusters(3000, 96, 30, spread=4)
    yield "30 simulated classes, 10%", make_uniform_noise_sampler(X, y, 0.1)
    yield (
        "digits, 10% to a similar class",
        make_pair_noise_sampler(pixels / 16, digit_labels, 0.1, [6, 7, 3, 8, 9, 3, 0, 1, 3, 4]),
    )


def report_class_noise_detection():
    """Print detection metrics for each kind of injected noise, as means over `SEEDS`."""
    print_header(
        "Wrong labels",
        *("AP", "AP, cleanlab"),
        *("F1", 'F1, `noise="random"`', "F1, cleanlab", "F1, reviewed"),
        *("Sum / wrong", 'Sum, `noise="random"`', "Sum, reviewed"),
    )
    for name, sampler in iter_noise_samplers():
        results = []
        for X, given_labels, true_labels in map(sampler, SEEDS):
            explainer = InfluenceExplainer(MODEL).fit(X, given_labels)
            is_wrong = given_labels != true_labels
            issues = explainer.label_issues()
            reviewed_indices = issues.nsmallest(100, "review_order")["position"]
            reviewed_issues = explainer.label_issues(
                dict(zip(reviewed_indices, true_labels[reviewed_indices], strict=True))
            )
            random_noise_issues = explainer.label_issues(noise="random")
            C = select_C_by_cross_validation(X, given_labels)
            rankings = (
                extract_ranks_and_flags(issues),
                extract_ranks_and_flags(random_noise_issues),
                compute_cleanlab_scores_and_flags(X, given_labels, C),
                extract_ranks_and_flags(reviewed_issues),
            )
            average_precision, f1 = np.transpose(
                [compute_average_precision_and_f1(is_wrong, *ranking) for ranking in rankings]
            )
            score_sum_ratios = [
                table["score"].sum() / is_wrong.sum()
                for table in (issues, random_noise_issues, reviewed_issues)
            ]
            results.append([average_precision[0], average_precision[2], *f1, *score_sum_ratios])
        print_row(name, *(f"{mean:.2f}" for mean in np.mean(results, axis=0)))


def report_detection_from_probabilities():
    """Compare both libraries' `find_label_issues` on three models' out-of-fold probabilities."""
    print_header(
        "Out-of-fold probabilities", "Mean F1", "Mean F1, cleanlab", "Sets below cleanlab", "Sets"
    )
    boosting = HistGradientBoostingClassifier(
        max_iter=30, max_bins=16, max_features=0.2, random_state=0
    )
    datasets = [sampler(SEEDS[0]) for _, sampler in iter_noise_samplers()]
    dense_datasets = [dataset for dataset in datasets if isinstance(dataset[0], np.ndarray)]
    for model in (MODEL, boosting, RandomForestClassifier(60, random_state=0)):
        f1_pairs = []
        for X, given_labels, true_labels in dense_datasets if model is boosting else datasets:
            proba = cross_val_predict(model, X, given_labels, method="predict_proba")
            flag_masks = (
                extract_ranks_and_flags(find_label_issues(given_labels, proba))[1],
                find_cleanlab_issues(given_labels, proba, n_jobs=1),
            )
            f1_pairs.append([f1_score(given_labels != true_labels, mask) for mask in flag_masks])
        lower_count = sum(f1 < cleanlab_f1 for f1, cleanlab_f1 in f1_pairs)
        print_row(type(model).__name__, *np.mean(f1_pairs, axis=0), lower_count, len(f1_pairs))


def report_cleaned_model_loss():
    """Print the log loss on a held-out quarter with true labels, relative to no cleaning."""
    models = {
        strategy: CleanedModel(MODEL, strategy=strategy)
        for strategy in ("weight", "drop", "relabel")
    }
    models["CleanLearning"] = CleanLearning(MODEL, seed=0, find_label_issues_kwargs={"n_jobs": 1})
    print_header("Test loss / uncleaned", *models)
    datasets = [sampler(SEEDS[0]) for _, sampler in iter_noise_samplers()]
    for name, label_index in (("Noisy training labels", 1), ("True training labels", 2)):
        loss_ratios = []
        for dataset in datasets:
            X, y, true_labels = dataset[0], dataset[label_index], dataset[2]
            is_test = np.arange(len(y)) % 4 == 0
            fitted_models = [
                clone(model).fit(X[~is_test], y[~is_test]) for model in (MODEL, *models.values())
            ]
            probas = [model.predict_proba(X[is_test]) for model in fitted_models]
            losses = np.array([log_loss(true_labels[is_test], proba) for proba in probas])
            loss_ratios.append(losses[1:] / losses[0])
        print_row(f"{name}, mean", *(f"{ratio:.3f}" for ratio in np.mean(loss_ratios, axis=0)))
        print_row(f"{name}, worst", *(f"{ratio:.2f}" for ratio in np.max(loss_ratios, axis=0)))


def report_simulated_false_positives():
    """Print the fraction that `noise="random"` flags in simulated data without label errors."""
    print_header("Simulated correct labels, 30 runs", "Flagged, mean", "Runs over 2%")
    poisson = PoissonRegressor(alpha=1e-4)

    def iter_simulations(seed):
        """Yield a name, a model and the arguments of its `fit`."""
        rng = np.random.default_rng(seed)
        X, exposure = rng.normal(size=(1000, 3)), 400 ** rng.random(1000)
        effect, noise, uniform = X @ [0.5, 0.3, -0.4], rng.normal(size=1000), rng.random(1000)
        yield "Two classes, weak effects", MODEL, X[:200], (uniform < expit(effect))[:200]
        one_hot = np.hstack([np.eye(k)[rng.integers(k, size=600)] for k in (3, 4, 2)])
        y = uniform[:600] < expit(one_hot @ rng.normal(0, 0.4, 9))
        yield "Two classes, one-hot features", MODEL, one_hot, y
        y = uniform < expit(effect / 3 + np.sign(noise) * 1.3)
        yield "One dominant binary feature", MODEL, np.c_[X, noise > 0], y
        yield "Counts at rate 0.1", poisson, X, rng.poisson(0.1 * np.exp(effect))
        y = rng.poisson(exposure * np.exp(effect)) / exposure
        yield "Rates, exposure 400-fold", poisson, X, y, exposure
        yield "Heteroscedastic errors", Ridge(), X, 3 * effect + np.exp(effect) * noise
        yield "Lognormal errors", Ridge(), X, 3 * effect + np.exp(noise)

    flag_rates = {}
    for seed in range(100, 130):
        for name, model, *fit_args in iter_simulations(seed):
            issues = InfluenceExplainer(model).fit(*fit_args).label_issues(noise="random")
            flag_rates.setdefault(name, []).append(issues["is_issue"].mean())
    for name, rates in flag_rates.items():
        print_row(name, f"{np.mean(rates):.2%}", np.sum(np.array(rates) > 0.02))


def report_real_false_positives():
    """Print the fraction flagged in random sweep cases, whose labels are assumed correct."""
    print_header(
        "Unmodified real data sets", "Fits", "Flagged, median", "Fits over 3%", "Fits over 10%"
    )
    flag_rates = {"Classification": [], "Regression": []}
    for case_index in range(140):
        case = sweep.sample_sweep_case(SEEDS[0], case_index)
        try:
            explainer = InfluenceExplainer(case.pipeline).fit(case.X, case.y)
            issues = explainer.label_issues(noise="random")
        except ValueError:
            # sweep.py reports the cases that the library rejects.
            continue
        task = "Classification" if is_classifier(explainer) else "Regression"
        flag_rates[task].append(issues["is_issue"].mean())
    for task, rates in flag_rates.items():
        counts = (np.sum(np.array(rates) > threshold) for threshold in (0.03, 0.1))
        print_row(task, len(rates), f"{np.median(rates):.1%}", *counts)


if __name__ == "__main__":
    suites = {
        "classes": report_class_noise_detection,
        "clean": report_simulated_false_positives,
        "untouched": report_real_false_positives,
        "any_model": report_detection_from_probabilities,
        "cleaned": report_cleaned_model_loss,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of: {', '.join(suites)}; all by default")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        for name in args.suites or suites:
            print(f"\n## {name}\n")
            suites[name]()
