"""Detection of wrong numeric targets when the correct ones are far from normally distributed."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import load_r_dataset
from scipy import stats
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import f1_score
from sklearn.preprocessing import scale

from skinfluence import CleanedModel, InfluenceExplainer
from skinfluence._cleaning.target_noise.point_masses import PointMasses
from skinfluence._cleaning.target_noise.residual_model import MixtureParams, ResidualMixture

RNG = np.random.default_rng(21)
ROW_COUNT = 2000
X = RNG.normal(size=(ROW_COUNT, 4))
LINEAR_PREDICTOR, WEIGHTS = X @ [0.3, 0.2, -0.2, 0], 400 ** RNG.random(ROW_COUNT)
POISSON, RIDGE = lm.PoissonRegressor(alpha=1e-4), lm.Ridge()
# Each case is the model, y, the sample weights and the maximum flagged fraction.
CLEAN_TARGET_CASES = {
    "rare counts": (POISSON, RNG.poisson(0.1 * np.exp(LINEAR_PREDICTOR)), None, 0.005),
    "exposure": (
        POISSON,
        RNG.poisson(WEIGHTS * np.exp(LINEAR_PREDICTOR)) / WEIGHTS,
        WEIGHTS,
        0.005,
    ),
    "precision": (
        RIDGE,
        LINEAR_PREDICTOR + RNG.normal(size=ROW_COUNT) / WEIGHTS**0.5,
        WEIGHTS,
        0.005,
    ),
    "non-precision weights": (RIDGE, LINEAR_PREDICTOR + RNG.normal(size=ROW_COUNT), WEIGHTS, 0.005),
    "heteroscedastic": (
        RIDGE,
        5 * LINEAR_PREDICTOR + np.exp(2 * LINEAR_PREDICTOR) * RNG.normal(size=ROW_COUNT),
        None,
        0.02,
    ),
    "lognormal": (RIDGE, 5 * LINEAR_PREDICTOR + RNG.lognormal(size=ROW_COUNT), None, 0.03),
    "many zeros": (
        POISSON,
        RNG.poisson(9 * np.exp(LINEAR_PREDICTOR)) * (RNG.random(ROW_COUNT) < 0.5),
        None,
        0.005,
    ),
    "ratings": (
        RIDGE,
        np.clip(np.round(4 + 2 * LINEAR_PREDICTOR + RNG.normal(size=ROW_COUNT)), 1, 5),
        None,
        0.005,
    ),
    "gamma": (
        lm.GammaRegressor(alpha=1e-4),
        np.exp(LINEAR_PREDICTOR) * RNG.gamma(2, 1, ROW_COUNT),
        None,
        0.005,
    ),
}


def compute_label_issues(model, X, y, weights=None, reviewed=None):
    return InfluenceExplainer(model).fit(X, y, weights).label_issues(reviewed)


def test_mixture_probabilities_match_scipy_distributions():
    midpoint, empty_mask = np.linspace(-9, 9, 7), np.zeros(7, bool)
    # The given targets, then divided by 10 and by 0.1. The restored intervals are narrow.
    midpoints = np.array([midpoint, midpoint / 10, midpoint * 10])
    half_widths = np.repeat([[0.5], [1e-4], [1e-4]], 7, axis=1)
    mixture = ResidualMixture(midpoints, half_widths, PointMasses(*[empty_mask] * 4), None, 0.8)
    log_correct, log_wrong = mixture.compute_component_log_joint(
        MixtureParams(0.0, 0.7, 0.0, 0.0, 0.0, 0.0, 0.0)
    )
    johnson_scale = 1 / (0.4 * np.cosh(0.7))
    johnson = stats.johnsonsu(-0.7 / 0.4, 1 / 0.4, -np.sinh(0.7) * johnson_scale, johnson_scale)
    johnson_proba = johnson.cdf(midpoints + half_widths) - johnson.cdf(midpoints - half_widths)
    cauchy_proba = stats.cauchy(0, 6).cdf(midpoint + 0.5) - stats.cauchy(0, 6).cdf(midpoint - 0.5)
    assert_allclose(np.exp(log_correct), 0.775 * johnson_proba[0], 1e-6)
    assert_allclose(
        np.exp(log_wrong), 0.225 * (cauchy_proba + johnson_proba[1:].mean(axis=0)) / 2, 1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("case_name", CLEAN_TARGET_CASES)
def test_gross_errors_are_flagged_and_clean_targets_are_not(case_name):
    model, y, weights, max_flagged_fraction = CLEAN_TARGET_CASES[case_name]
    assert compute_label_issues(model, X, y, weights)["is_issue"].mean() <= max_flagged_fraction
    y_corrupted = y.astype(float)
    y_corrupted[:10] = np.round(np.linspace(8, 20, 10) * y.max())
    issues = compute_label_issues(model, X, y_corrupted, weights)
    assert set(issues["position"][:10]) == set(range(10)) and issues["is_issue"][:10].all()


def test_doubled_count_with_large_exposure_ranks_first():
    model, y, weights, _ = CLEAN_TARGET_CASES["exposure"]
    row_index = np.abs(weights * np.exp(LINEAR_PREDICTOR) - 200).argmin()
    issues = compute_label_issues(model, X, y * (1 + (np.arange(ROW_COUNT) == row_index)), weights)
    assert issues["position"].iloc[0] == row_index and issues["is_issue"].iloc[0]


@pytest.mark.parametrize(
    ("table_name", "target"), [("NMES1988", "hospital"), ("Affairs", "affairs")]
)
@pytest.mark.parametrize("model", [POISSON, RIDGE], ids=repr)
def test_real_zero_inflated_counts_get_few_flags(model, table_name, target):
    frame = load_r_dataset("AER", table_name).select_dtypes("number")
    y = frame.pop(target)
    assert compute_label_issues(model, scale(frame), y)["is_issue"].mean() <= 0.03


@pytest.mark.parametrize("model", [lm.LinearRegression(), RIDGE], ids=repr)
@pytest.mark.parametrize(
    ("table_name", "outlier_row_numbers"),
    # From Rousseeuw and Leroy, Robust Regression and Outlier Detection (1987).
    [("hbk", range(1, 11)), ("telef", range(15, 21)), ("starsCYG", [11, 20, 30, 34])],
)
def test_masked_outliers_rank_first(model, table_name, outlier_row_numbers):
    values = load_r_dataset("robustbase", table_name).to_numpy()
    issues = compute_label_issues(model, values[:, :-1], values[:, -1])
    assert set(issues["position"][: len(outlier_row_numbers)] + 1) == set(outlier_row_numbers)
    assert len(outlier_row_numbers) <= issues["is_issue"].sum() <= len(outlier_row_numbers) + 2


def test_high_leverage_rows_are_scored_relative_to_prediction_variance():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 45))
    X[:5] *= 100
    y = X.sum(axis=1) + rng.normal(size=200)
    explainer = InfluenceExplainer(lm.LinearRegression()).fit(X, y)
    issues = explainer.label_issues(influence=True).sort_index()
    # Their leave-one-out residuals are many standard deviations, as expected at high leverage.
    assert issues["loo_loss"][:5].min() > 6**2 and not issues["is_issue"][:5].any()


def test_category_with_large_effect_is_not_flagged():
    is_in_category = np.arange(ROW_COUNT) < 100
    y = LINEAR_PREDICTOR + 500 * is_in_category + np.random.default_rng(0).normal(size=ROW_COUNT)
    assert not compute_label_issues(RIDGE, np.column_stack([X, is_in_category]), y)[
        "is_issue"
    ].any()


@pytest.mark.parametrize("jitter", [0, 1e-6])
def test_noiseless_targets_are_flagged_only_where_corrupted(jitter):
    y = LINEAR_PREDICTOR + jitter * (np.arange(ROW_COUNT) % 7 == 0)
    assert not compute_label_issues(lm.LinearRegression(), X, y)["is_issue"].any()
    y[:10] += np.linspace(0.1, 5, 10)
    assert set(compute_label_issues(lm.LinearRegression(), X, y).query("is_issue").index) == set(
        range(10)
    )


def test_sentinel_value_is_flagged_but_constant_target_is_not():
    y = 100 + LINEAR_PREDICTOR + np.random.default_rng(0).normal(size=ROW_COUNT)
    y[:250] = 0
    assert compute_label_issues(RIDGE, X, y).sort_index()["is_issue"].tolist() == (y == 0).tolist()
    assert not compute_label_issues(RIDGE, X, np.full(ROW_COUNT, 3.0))["is_issue"].any()


def test_transformed_target_supports_multioutput_and_reviewed_values():
    noise = np.random.default_rng(0).normal(0, 0.05, (ROW_COUNT, 2))
    y = np.exp(LINEAR_PREDICTOR[:, None] + noise)
    y[3, 1] *= 10
    model = TransformedTargetRegressor(RIDGE, func=np.log, inverse_func=np.exp)
    top_issue = compute_label_issues(model, X, y).iloc[0]
    assert (top_issue["position"], top_issue["suspect_label"]) == (3, 1)
    assert_allclose(top_issue["suggested"], np.exp(LINEAR_PREDICTOR[3]), rtol=0.02)
    issues = compute_label_issues(model, X, y[:, 1], reviewed={3: y[3, 1], 4: 2.0})
    assert issues["score"][[3, 4]].tolist() == [0, 1] and issues["suggested"][4] == 2


HEAVY_TAIL_SAMPLERS = {
    "lognormal": lambda rng: rng.lognormal(0, 2, ROW_COUNT),
    "Pareto": lambda rng: rng.pareto(1.5, ROW_COUNT) + 1,
    "mostly zero": lambda rng: rng.lognormal(0, 1.5, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.1),
    "some negative": lambda rng: rng.lognormal(0, 1.5, ROW_COUNT) - 0.5,
    "all negative": lambda rng: -rng.lognormal(0, 1.5, ROW_COUNT),
    "bimodal": lambda rng: rng.normal(10, 0.5, ROW_COUNT) + 90 * (rng.random(ROW_COUNT) < 0.35),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1000, 1001])
@pytest.mark.parametrize("name", HEAVY_TAIL_SAMPLERS)
def test_cleaning_keeps_mean_of_heavy_tailed_target(name, seed):
    y = np.exp(LINEAR_PREDICTOR) * HEAVY_TAIL_SAMPLERS[name](np.random.default_rng(seed))
    strategy = ("weight", "drop", "relabel")[seed % 3]
    assert CleanedModel(RIDGE, strategy=strategy).fit(X, y).predict(X).mean() == pytest.approx(
        y.mean(), rel=0.05
    )


@pytest.mark.parametrize("model", [RIDGE, lm.TweedieRegressor(power=1.5)], ids=repr)
def test_cleaning_keeps_mean_of_medical_costs(model):
    frame = load_r_dataset("Ecdat", "MedExp").sample(2000, random_state=0)
    y = frame.pop("med")
    X = scale(pd.get_dummies(frame).astype(float))
    expected = clone(model).fit(X, y).predict(X).mean()
    assert CleanedModel(model).fit(X, y).predict(X).mean() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("factor", [0.1, 10])
@pytest.mark.parametrize("model", [RIDGE, lm.QuantileRegressor(quantile=0.9, alpha=0)], ids=repr)
def test_misplaced_decimal_points_in_prices_are_flagged(model, factor):
    frame = load_r_dataset("AER", "HousePrices")
    y = frame.pop("price")
    X = scale(pd.get_dummies(frame).astype(float))
    is_wrong = np.arange(len(y)) % 40 == 0
    cleaned = CleanedModel(model).fit(X, y.where(~is_wrong, factor * y))
    assert f1_score(is_wrong, cleaned.issues_.sort_index()["is_issue"]) > 0.9


@pytest.mark.parametrize(("constant", "outlier"), [(1, 1000), (2.5, 1000), (1000, 1), (-3, 50.5)])
def test_outlier_among_equal_targets_is_flagged(constant, outlier):
    issues = compute_label_issues(RIDGE, X[:100], np.append(np.full(99, constant), outlier))
    assert issues.query("is_issue").index.tolist() == [99] and issues["score"][99] > 0.99


def test_few_claims_among_zeros_are_not_flagged():
    y = np.append(np.zeros(97), [500, 730, 1200])
    assert not compute_label_issues(RIDGE, X[:100], y)["is_issue"].any()
