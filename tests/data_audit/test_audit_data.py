"""`audit_data`, against planted faults and scikit-learn refits."""

import pickle
import warnings
from functools import cache
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import make_classification, make_regression
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVR

from skinfluence import AuditReport, InfluenceExplainer, audit_data
from skinfluence._data_audit.repair import repair_cells
from skinfluence._utils.row_display import get_row_values

CHECKS = {"label_issues", "feature_issues", "duplicates", "slices"}
MODEL = make_pipeline(
    make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")), remainder=OneHotEncoder()
    ),
    LogisticRegression(solver="newton-cholesky", tol=1e-10),
)
CELL_ROWS, LABEL_ROWS, COPIED_ROWS = np.arange(1, 80, 10), np.arange(102, 400, 10), [504, 514, 524]


def make_loans(row_count, seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(row_count, 5))
    X = pd.DataFrame(z * [8, 900, 3, 40, 2] + [45, 5000, 20, 300, 12]).set_axis(
        ["age", "income", "years", "debt", "term"], axis=1
    )
    X["region"] = rng.choice(["north", "south"], row_count)
    is_repaid = rng.random(row_count) < expit(z @ [1, 4, 1, -2, 0])
    X.index = [f"loan{seed}-{k}" for k in range(row_count)]
    return X, pd.Series(np.where(is_repaid, "repaid", "default"), X.index)


@cache
def make_messy_loans():
    """Return X, y, the sources, and test rows of which the last two are training rows."""
    (X, y), (X_test, y_test) = make_loans(800, 0), make_loans(400, 1)
    source = np.array(list("ABCDEFGHIJ") * 80)
    X.iloc[CELL_ROWS, 1] = np.tile([-9999, 5e6], 4)
    is_flipped = (source == "D") | np.isin(np.arange(800), LABEL_ROWS)
    y[is_flipped] = y[is_flipped].map({"repaid": "default", "default": "repaid"})
    order = [*range(800), *COPIED_ROWS]
    X_test, y_test = (
        pd.concat([X_test, X.iloc[[605, 615]]]),
        pd.concat([y_test, y.iloc[[605, 615]]]),
    )
    return X.iloc[order], y.iloc[order], source[order], X_test, y_test


@cache
def audit_messy_loans():
    X, y, source, X_test, y_test = make_messy_loans()
    return audit_data(MODEL, X, y, X_test=X_test, y_test=y_test, metadata={"source": source})


def get_statuses(report):
    return report.summary.groupby("check")["status"].agg(set).to_dict()


def test_messy_table_reports_all_four_faults():
    summary = audit_messy_loans().summary.set_index("finding")
    cells = summary.filter(like="column income", axis=0).iloc[0]
    assert_array_equal(cells["rows"], CELL_ROWS)
    assert cells["status"] == "harmful"
    assert summary.index[0] == cells.name
    assert summary.loc['Slice: source == "D"', "status"] == "harmful after repair"
    assert_array_equal(summary.loc["Copies of earlier rows", "rows"], [800, 801, 802])
    assert {605, 615} <= set(summary.loc["Copies of test rows", "rows"])
    assert np.isin(LABEL_ROWS, summary.loc["Suspect labels", "rows"]).mean() > 0.5
    assert summary["change_if_removed"].is_monotonic_increasing


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_untouched_table_claims_no_harm(seed):
    (X, y), (X_test, y_test) = make_loans(800, seed), make_loans(400, seed + 1)
    metadata = {"source": list("ABCDEFGHIJ") * 80}
    summary = audit_data(MODEL, X, y, X_test=X_test, y_test=y_test, metadata=metadata).summary
    assert set(summary["check"]) == CHECKS
    assert set(summary["status"]) <= {"nothing found", "no harm shown"}


def test_changes_and_intervals_match_refits_without_copied_test_rows():
    X, y, _, X_test, y_test = make_messy_loans()
    report = audit_messy_loans()
    copies = report.duplicates.query("other_split == 'test'")["other_position"]
    assert {400, 401} <= set(copies)
    X_test, y_test = (data[~np.isin(np.arange(402), copies)] for data in (X_test, y_test))

    def compute_losses(dropped_rows):
        kept = np.setdiff1d(np.arange(len(y)), dropped_rows)
        proba = clone(MODEL).fit(X.iloc[kept], y.iloc[kept]).predict_proba(X_test)
        return -np.log(np.where(y_test == "repaid", proba[:, 1], proba[:, 0]))

    before = compute_losses([])
    assert (report.train_count, report.test_count) == (803, len(y_test))
    assert_allclose(report.test_loss, before.mean(), rtol=1e-6)
    for row in report.summary.itertuples():
        after = compute_losses(row.rows)
        assert_allclose(row.change_if_removed, (after - before).mean(), rtol=1e-4, atol=1e-7)
        resamples = np.random.default_rng(1).choice(after - before, (5000, len(before)))
        expected = np.quantile(resamples.mean(axis=1), [0.025, 0.975])
        # Both intervals have Monte Carlo error, of about 2% of their width.
        assert_allclose([row.change_low, row.change_high], expected, atol=0.07 * np.ptp(expected))


def test_slices_table_is_measured_on_unrepaired_table():
    report = audit_messy_loans()
    assert any("in place of 8 suspect cells" in note for note in report.notes)
    expected = report.summary.query("check == 'slices'")["change_if_removed"]
    assert_array_equal(np.sort(report.slices["change_if_removed"]), expected)
    assert (make_messy_loans()[0]["income"].iloc[CELL_ROWS] == np.tile([-9999, 5e6], 4)).all()


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype({0: "Int16", 1: "category"}).set_axis([7] * len(X)),
        lambda X: X.to_numpy(),
        lambda X: X.to_numpy().tolist(),
        lambda X: pytest.importorskip("polars").DataFrame(X.rename(columns=str).to_dict("list")),
    ],
)
def test_repair_takes_nearest_value_and_preserves_dtypes(convert):
    X = pd.DataFrame({0: [*range(100, 160, 2), -999], 1: ["north", "south"] * 15 + ["South "]})
    data = convert(X)
    names = list(getattr(data, "columns", [0, 1]))
    cells = pd.DataFrame({"position": 30, "column": names, "expected": [120.9, "south"]})
    repaired = repair_cells(data, cells)
    assert get_row_values(repaired, 30) == [120, "south"]
    assert get_row_values(repaired, 3) == [106, "south"]
    assert get_row_values(data, 30) == [-999, "South "]
    assert list(getattr(repaired, "dtypes", [])) == list(getattr(data, "dtypes", []))


def test_numbers_stored_as_text_are_repaired_and_plotted():
    X, y, *_ = make_messy_loans()
    X = X.round(1).astype(str).drop(columns="region")
    X.iloc[5, 1] = "?"
    parser = FunctionTransformer(lambda X: X.apply(pd.to_numeric, errors="coerce").fillna(0))
    report = audit_data(make_pipeline(parser, StandardScaler(), LogisticRegression()), X, y)
    assert set(CELL_ROWS) <= set(report.feature_issues["position"])
    assert "Column income, by row" in report._repr_html_()
    assert report.label_issues is not None


def test_trusted_rows_expose_second_population_of_targets():
    X, y = make_regression(700, 4, noise=10, random_state=0)
    test_rows = {"X_test": X[400:], "y_test": y[400:]}
    assert not audit_data(Ridge(), X[:400], y[:400], **test_rows).label_issues["is_issue"].any()
    y[:100] += 80
    assert not audit_data(Ridge(), X[:400], y[:400]).label_issues["is_issue"].any()
    issues = audit_data(Ridge(), X[:400], y[:400], **test_rows).label_issues
    is_wrong = issues.query("is_issue")["position"] < 100
    assert is_wrong.sum() >= 95
    assert is_wrong.mean() > 0.8
    assert issues["score"].is_monotonic_decreasing


def test_frozen_model_gives_same_findings():
    X, y, source, X_test, y_test = make_messy_loans()
    frozen = FrozenEstimator(clone(MODEL).fit(X, y))
    report = audit_data(frozen, X, y, X_test=X_test, y_test=y_test, metadata={"source": source})
    columns = ["finding", "size", "status", "change_if_removed"]
    pd.testing.assert_frame_equal(report.summary[columns], audit_messy_loans().summary[columns])


def test_rows_that_are_equal_by_chance_are_not_harmful():
    """Dropping the typical rows helps a linear model on the compared rows, which are atypical."""
    rng = np.random.default_rng(0)
    is_typical = rng.random((900, 1)) < 0.5
    X = np.where(is_typical, rng.integers(2, size=(900, 6)), rng.normal(3, 1, (900, 6)))
    y = X[:, 0] ** 2 + rng.normal(size=900)
    summary = audit_data(Ridge(), X[:600], y[:600], X_test=X[600:], y_test=y[600:]).summary
    copies = summary.query("check == 'duplicates'")
    assert (copies["change_high"] < 0).any()
    assert set(copies["status"]) == {"no harm shown"}


def make_linear_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(50, 5, (row_count, 4))
    return X, X.sum(axis=1) + rng.normal(size=row_count)


def test_repaired_cells_do_not_become_label_issues():
    X, y = make_linear_table(500)
    X[:300:30, 2] = -999
    report = audit_data(Ridge(), X[:300], y[:300], X_test=X[300:], y_test=y[300:])
    assert report.summary.query("status == 'harmful'")["check"].tolist() == ["feature_issues"]


def test_single_gross_error_is_harmful_at_any_position():
    for position in range(0, 30, 5):
        X, y = make_linear_table(60)
        y[position] *= 1000
        report = audit_data(Ridge(), X[:30], y[:30], X_test=X[30:], y_test=y[30:])
        assert get_statuses(report)["label_issues"] == {"harmful"}


def test_extreme_test_cell_does_not_hide_slice():
    X, y = make_linear_table(500)
    source = np.array(list("ABCD") * 75)
    y[:300][source == "B"] += 20
    X[400, 1] = -999
    report = audit_data(Ridge(), X[:300], y[:300], X_test=X[300:], y_test=y[300:], metadata=source)
    assert report.slices["condition"].tolist() == ['metadata == "B"']
    assert any("suspect cells: 1 of" in note for note in report.notes)


@pytest.mark.parametrize("flipped_count", [0, 60])
def test_underconfident_model_shows_harm_only_with_wrong_labels(flipped_count):
    X, y = make_classification(900, 6, class_sep=1.5, flip_y=0.03, random_state=0)
    y[:flipped_count] ^= 1
    report = audit_data(
        LogisticRegression(C=0.02), X[:500], y[:500], X_test=X[500:], y_test=y[500:]
    )
    labels = report.summary.query("check == 'label_issues'").iloc[0]
    assert labels["change_high"] < 0
    assert labels["status"] == ("harmful" if flipped_count else "no harm shown")


def test_tiny_table_never_reads_as_passed():
    X, y = make_linear_table(55)
    summary = audit_data(Ridge(), X[:5], y[:5], X_test=X[5:], y_test=y[5:]).summary
    summary = summary.set_index("check").loc[["label_issues", "slices"]]
    assert summary["status"]["slices"] == "inconclusive"
    assert summary["note"].str.contains("under 20 training rows").all()


@pytest.mark.parametrize("dtype", [float, str])
@pytest.mark.parametrize("model", [Ridge(), make_pipeline(StandardScaler(copy=False), Ridge())])
def test_slice_is_found_with_in_place_scaler_and_numeric_text(model, dtype):
    X, y = make_linear_table(600)
    source = np.arange(400) % 8
    y[:400][source == 1] += 8
    X = X.astype(dtype).astype(object if dtype is str else float)
    original = X.copy()
    explainer = InfluenceExplainer(model)
    slices = explainer.fit(X[:400], y[:400]).find_harmful_slices(X[400:], y[400:], metadata=source)
    assert slices["condition"].tolist() == ["metadata == 1"]
    assert_array_equal(X, original)


def test_repair_does_not_create_slice():
    X, y = make_linear_table(900)
    source = np.arange(600) % 4
    X[:600][(source == 1) & (X[:600, 1] > 52), 1] = -999
    report = audit_data(Ridge(), X[:600], y[:600], X_test=X[600:], y_test=y[600:], metadata=source)
    assert report.slices.empty
    assert get_statuses(report)["feature_issues"] == {"harmful"}


def test_wrong_target_beside_restored_cell_is_flagged():
    X, y = make_linear_table(300)
    X[7, 0] *= 1000
    y[7] += 200
    report = audit_data(Ridge(), X, y)
    assert report.feature_issues["position"].tolist() == [7]
    assert report.label_issues["is_issue"][7]


def test_report_lists_every_member_of_cluster():
    X, y = make_linear_table(130)
    X[[41, 42, 43]], y[[41, 42]] = X[40], y[40]
    X[[51, 52, 120]], y[[51, 52]] = X[50], y[50]
    report = audit_data(Ridge(), X[:100], y[:100], X_test=X[100:], y_test=y[100:])
    for entry in report.entries:
        if entry.check == "duplicates":
            assert set(map(str, entry.finding.rows)) <= {line[1] for line in entry.evidence.listing}
    assert len(report.summary.query("check == 'duplicates'")) == 3


@pytest.mark.parametrize("fault", ["shared sentinel", "gross targets"])
def test_source_is_found_beside_larger_fault(fault):
    X, y = make_linear_table(900)
    source = np.arange(600) % 8
    y[:600][source == 1] += 10
    if fault == "shared sentinel":
        X[::33, 2] = -999
    else:
        y[[4, 30]] *= 1000
    y = pd.Series(y)
    report = audit_data(Ridge(), X[:600], y[:600], X_test=X[600:], y_test=y[600:], metadata=source)
    assert report.slices["condition"].tolist() == ["metadata == 1"]
    statuses = get_statuses(report)
    assert statuses["feature_issues" if fault == "shared sentinel" else "label_issues"] == {
        "harmful"
    }
    assert any("are left out, since" in note for note in report.notes) == (
        fault == "shared sentinel"
    )


def test_unsupported_estimator_is_refitted():
    X, y = make_regression(300, 4, noise=5, random_state=0)
    y[:3] += 3000
    model = RandomForestRegressor(8, random_state=0)
    report = audit_data(model, X[:200], y[:200], X_test=X[200:], y_test=y[200:])
    labels = report.summary.query("check == 'label_issues'").iloc[0]
    assert {0, 1, 2} <= set(labels["rows"])
    assert labels["status"] == "harmful"
    kept = np.setdiff1d(np.arange(200), labels["rows"])
    after, before = (
        np.mean((clone(model).fit(X[rows], y[rows]).predict(X[200:]) - y[200:]) ** 2)
        for rows in (kept, np.arange(200))
    )
    assert_allclose(labels["change_if_removed"], after - before)
    assert not hasattr(model, "n_features_in_")


def test_without_test_rows_nothing_reads_as_harmless():
    X, y, *_ = make_messy_loans()
    report = audit_data(MODEL, X, y)
    assert get_statuses(report) == {
        check: {"not run" if check == "slices" else "not measured"} for check in CHECKS
    }
    assert report.slices is None
    assert report.summary["note"].str.contains("X_test and y_test").all()
    assert "is not measured" in report._repr_html_()


def test_check_that_cannot_run_gives_reason():
    X, y = make_regression(130, 4, noise=5, random_state=0)
    X = sparse.csr_array(X)
    report = audit_data(Ridge(), X[:100], y[:100], X_test=X[100:], y_test=y[100:])
    notes = report.summary.query("status == 'not run'").set_index("check")["note"]
    assert "sparse" in notes["feature_issues"]
    assert "40 validation rows" in notes["slices"]
    assert report.feature_issues is None
    assert "2 of 4 checks gave no answer" in report._repr_html_()
    assert "sparse" in repr(report)


def test_precomputed_kernel_has_no_cells():
    X, y = make_regression(60, 4, noise=5, random_state=0)
    report = audit_data(SVR(kernel="precomputed"), X @ X.T, y)
    assert get_statuses(report)["feature_issues"] == {"not run"}


def test_weak_model_is_inconclusive_under_any_warning_filter():
    rng = np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore"):
        report = audit_data(
            LogisticRegression(), rng.normal(size=(300, 4)), rng.random(300) < 0.5, noise="random"
        )
    labels = report.summary.query("check == 'label_issues'").iloc[0]
    assert labels["status"] == "inconclusive"
    assert "barely predicts" in labels["note"]


def test_test_rows_that_are_all_copies_measure_nothing():
    X, y = make_regression(100, 4, noise=5, random_state=0)
    report = audit_data(Ridge(), X, y, X_test=X[:50], y_test=y[:50])
    assert get_statuses(report)["duplicates"] == {"not measured"}
    assert "0 of 50" in report.summary.set_index("check")["note"]["slices"]


def test_conflicting_copies_list_whole_cluster():
    X, y = make_regression(100, 4, noise=5, random_state=0)
    X[[10, 20]], y[10] = X[5], y[5]
    summary = audit_data(Ridge(), X, y).summary.query("check == 'duplicates'")
    assert summary["finding"].tolist() == ["Copies with different labels"]
    assert_array_equal(summary["rows"].iloc[0], [5, 10, 20])


def test_suspect_test_cells_are_noted():
    X, y, _, X_test, y_test = make_messy_loans()
    X_test = X_test.assign(debt=X_test["debt"].where(np.arange(402) != 7, -9999))
    notes = audit_data(MODEL, X, y, X_test=X_test, y_test=y_test).notes
    assert any("suspect cells: 1 of" in note for note in notes)
    assert not any("suspect cells:" in note for note in audit_messy_loans().notes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y_test": [1]}, "without X_test"),
        ({"noise": "none"}, "noise"),
        ({"metadata": {"source": ["A"]}}, "metadata has 1 rows"),
        ({"X_test": np.zeros((3, 4)), "y_test": [1, 2]}, "3"),
        ({"X_test": np.zeros((3, 9)), "y_test": [1, 2, 3]}, "9"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        audit_data(Ridge(), *make_regression(50, 4, random_state=0), **arguments)


class PageReader(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attribute_names, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attribute_names.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_file_shows_findings_in_order_with_rows_plots_and_next_steps(tmp_path):
    report = pickle.loads(pickle.dumps(audit_messy_loans()))
    assert isinstance(report, AuditReport)
    report.to_html(tmp_path / "audit.html")
    page = PageReader((tmp_path / "audit.html").read_text(encoding="utf-8"))
    for number, finding in enumerate(report.summary["finding"], 1):
        assert page.text.count(f"{number}. {finding}") == 2
    assert page.text.count("Next step.") == len(report.summary)
    assert all(
        text in page.text
        for text in ["loan0-11", "-9999", "test row loan0-605", "loan0-504 (position 800)"]
    )
    assert {"svg", "circle"} <= page.tags
    assert not {"src", "href"} & page.attribute_names
    assert "<" not in page.text


def test_user_text_stays_text():
    markup = '"><img src=x>{{7*7}}'
    X, y, source, X_test, y_test = make_messy_loans()

    def add_markup(X, y):
        return X.add_suffix(markup).add_suffix(markup, axis=0), (y + markup).to_numpy()

    X_test, y_test = add_markup(X_test, y_test)
    metadata = {markup: np.char.add(source, markup)}
    report = audit_data(MODEL, *add_markup(X, y), X_test=X_test, y_test=y_test, metadata=metadata)
    page = PageReader(report._repr_html_())
    assert "img" not in page.tags
    assert f"Column income{markup}" in page.text


def test_texts_are_audited_and_shown():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    texts = [" ".join(f"w{k}" for k in rng.integers(60, size=12) + 40 * label) for label in y]
    texts[1], y[1] = texts[0], 1 - y[0]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression())
    report = audit_data(model, texts[:150], y[:150], X_test=texts[150:], y_test=y[150:])
    assert get_statuses(report)["feature_issues"] == {"not run"}
    assert texts[0] in report._repr_html_()
