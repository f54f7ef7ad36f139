"""The Displays: plotted values, labels, colours and argument validation."""

from functools import partial

import data
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    compute_refit_loss_changes,
    compute_row_losses,
    load_dataset,
    load_docstring_corpus,
    make_logistic_regression,
    make_sample_weights,
    refit_without_groups,
)
from scipy.sparse import coo_array
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import skinfluence as si

X, y, X_test, y_test = load_dataset("digits-scaled-200")
EXPLAINER = si.InfluenceExplainer(make_logistic_regression()).fit(X, y)
RESIDUAL_LABEL = "(intercept and the rest)"


@pytest.fixture(autouse=True)
def figure_cleanup():
    yield
    for figure_number in plt.get_fignums():
        plt.figure(figure_number).canvas.draw()
    plt.close("all")


def get_bar_widths(display):
    names = [text.get_text() for text in display.ax_.get_yticklabels()]
    return dict(zip(names, [bar.get_width() for bar in display.bars_], strict=True))


def test_influence_display_draws_extreme_rows_as_bars_or_thumbnails():
    _, ax = plt.subplots()
    display = si.InfluenceDisplay.from_explainer(EXPLAINER, X_test, y_test, k=3, ax=ax)
    sorted_influence = np.sort(EXPLAINER.explain(X_test, y_test).mean(axis=0))[::-1]
    assert display.ax_ is ax
    assert_allclose(
        [bar.get_width() for bar in display.bars_],
        np.r_[sorted_influence[:3], sorted_influence[-3:]],
        rtol=0.03,
    )
    assert display.plot().ax_ is not ax
    display = si.InfluenceDisplay.from_explainer(EXPLAINER, X_test, y_test, k=3, image_shape=(8, 8))
    assert len(display.images_) == 6
    assert_array_equal(display.images[0].ravel(), X[display.rows[0]])
    with pytest.raises(ValueError, match="image_shape"):
        si.InfluenceDisplay.from_explainer(EXPLAINER, X_test, y_test, image_shape=(7, 8))


@pytest.mark.parametrize("n_test, is_weighted", [(1, False), (20, False), (20, True)])
def test_influence_bars_match_refits_under_weak_penalty(n_test, is_weighted):
    X, y, X_test, y_test = load_dataset("cancer-scaled-150")
    test_data, weights = (
        (X_test[:n_test], y_test[:n_test]),
        make_sample_weights(y_test) if is_weighted else None,
    )
    explainer = si.InfluenceExplainer(make_logistic_regression(C=100, max_iter=1000)).fit(X, y)
    display = si.InfluenceDisplay.from_explainer(explainer, *test_data, k=3, sample_weight=weights)
    expected = compute_refit_loss_changes(
        make_logistic_regression(C=100), X, y, *test_data, np.arange(len(y))[:, None]
    )
    expected = np.average(expected, axis=0, weights=weights)
    assert_allclose(list(get_bar_widths(display).values()), expected[display.rows], rtol=0.02)
    assert_allclose(display.changes, np.sort(expected)[[-1, -2, -3, 2, 1, 0]], rtol=0.02)


def test_title_names_test_row_and_prediction():
    def get_plot_title(explainer, *test_data, **options):
        return si.InfluenceDisplay.from_explainer(
            explainer, *test_data, k=1, **options
        ).ax_.get_title()

    predicted = EXPLAINER.predict(X_test[:1])[0]
    wrong_label = pd.Series([(predicted + 1) % 10], ["scan-7"])
    expected = f"Test row scan-7: actual {wrong_label.item()}, predicted {predicted}"
    assert get_plot_title(EXPLAINER, X_test[:1], wrong_label) == expected
    assert get_plot_title(EXPLAINER, X_test[:1], wrong_label, image_shape=(8, 8)).startswith(
        expected
    )
    assert get_plot_title(EXPLAINER, X_test, y_test) == "Mean over 20 test rows"
    assert get_plot_title(EXPLAINER, X_test, y_test, sample_weight=y_test + 1).startswith(
        "Weighted mean"
    )

    ridge = si.InfluenceExplainer(Ridge()).fit(X, np.c_[y, -y])
    first_output, second_output = ridge.predict(X_test[:1])[0]
    assert get_plot_title(ridge, X_test[:1], [[0.5, 1 / 3]]).replace("\n", " ") == (
        f"Test row: actual (0.5, 0.3333), predicted ({first_output:.4g}, {second_output:.4g})"
    )


@pytest.mark.filterwarnings("error:Glyph")
def test_bar_labels_show_truncated_texts():
    texts = [f"post {i}\n\tcosts $\\bad$\0" + " and on" * 500 for i in range(len(y))]
    display = si.InfluenceDisplay.from_explainer(EXPLAINER, X_test, y_test, k=2, texts=texts)
    for row, name in zip(display.rows, get_bar_widths(display), strict=True):
        assert name.startswith(f"{row}: {y[row]}\npost {row} costs $\\bad$ and on")
        assert name.endswith("…") and len(name) < 60
    for invalid_texts, message in [
        (texts[1:], "199 entries"),
        ("text", "one column"),
        (X, "one column"),
    ]:
        with pytest.raises(ValueError, match=message):
            si.InfluenceDisplay.from_explainer(EXPLAINER, X_test, y_test, texts=invalid_texts)


def test_texts_series_is_aligned_on_training_index():
    texts = pd.Series([f"post {i}" for i in range(500)])
    explainer = si.InfluenceExplainer(Ridge()).fit(X, pd.Series(y, texts.index[::-2][: len(y)]))
    display = si.InfluenceDisplay.from_explainer(explainer, X_test, y_test, k=2, texts=texts)
    assert [name.split("\n")[1] for name in display.names] == [
        f"post {499 - 2 * row}" for row in display.rows
    ]
    with pytest.raises(ValueError, match="index does not match"):
        si.InfluenceDisplay.from_explainer(explainer, X_test, y_test, texts=texts[: len(y)])


@pytest.mark.slow
def test_thumbnails_show_untransformed_rows_aligned_on_index():
    names = [f"scans/january/scan_{i:05}.png" for i in range(len(X))]
    pixels = pd.DataFrame(X, names)
    model = make_pipeline(PCA(10), make_logistic_regression())
    explainer = si.InfluenceExplainer(model).fit(pixels, y)
    make_display = partial(
        si.InfluenceDisplay.from_explainer, explainer, X_test[:1], y_test[:1], k=3
    )
    for X_train in (None, pixels[::-1], X):
        display = make_display(image_shape=(8, 8), X_train=X_train)
        assert_array_equal(display.images.reshape(6, 64), X[display.rows])
    with pytest.raises(ValueError, match="X_train's index does not match"):
        make_display(image_shape=(8, 8), X_train=pd.DataFrame(X))

    display.figure_.canvas.draw()
    first_box, second_box = (image.axes.title.get_window_extent() for image in display.images_[:2])
    assert not first_box.overlaps(second_box)
    assert f"{display.rows[0]:05}.png" in display.names[0]


def test_feature_bars_show_only_words_in_document():
    texts, labels = load_docstring_corpus()
    model = make_pipeline(TfidfVectorizer(), make_logistic_regression())
    explainer = si.InfluenceExplainer(model).fit(texts[1:], labels[1:])
    test_data, vectorizer = (texts[:1], labels[:1]), explainer.estimator_[0]
    gradient = explainer.explain_features(*test_data, [3])[0]
    product = gradient * vectorizer.transform(texts[4:5]).toarray()[0]
    make_display = partial(
        si.FeatureInfluenceDisplay.from_explainer, explainer, *test_data, 3, k=1000
    )
    assert set(get_bar_widths(make_display())) == {
        *vectorizer.build_analyzer()(texts[4]),
        RESIDUAL_LABEL,
    }
    assert get_bar_widths(make_display(kind="auto")) == get_bar_widths(make_display())
    bars = get_bar_widths(make_display(kind="gradient_times_input"))
    assert set(bars) == set(vectorizer.build_analyzer()(texts[4]))
    assert_allclose(list(bars.values()), [product[vectorizer.vocabulary_[word]] for word in bars])

    gradient_display = si.FeatureInfluenceDisplay.from_explainer(
        explainer, *test_data, 3, kind="gradient"
    )
    assert_allclose(
        list(get_bar_widths(gradient_display).values()),
        sorted(gradient, key=abs, reverse=True)[:15],
    )
    with pytest.raises(ValueError, match="kind must be"):
        si.FeatureInfluenceDisplay.from_explainer(explainer, *test_data, 3, kind="input")
    title = si.InfluenceDisplay.from_explainer(explainer, *test_data).ax_.get_title()
    assert " ".join(texts[0].split())[:30] in title


@pytest.mark.parametrize("sparse, centre_all", [(True, False), (False, False), (False, True)])
def test_feature_bars_omit_absent_categories(sparse, centre_all):
    X, y = (array[:400] for array in data.load_adult_census())
    X = X[["age", "capital-gain", "gender", "occupation"]]
    encoder = make_column_transformer(
        (StandardScaler(), ["age", "capital-gain"]),
        remainder=OneHotEncoder(),
        sparse_threshold=float(sparse),
        verbose_feature_names_out=False,
    )
    model = make_pipeline(encoder, *[StandardScaler()] * centre_all, make_logistic_regression())
    explainer, test_data = si.InfluenceExplainer(model).fit(X, y), (X[:20], y[:20])
    # The more frequent gender category is also absent from this row.
    row = np.flatnonzero((X["capital-gain"] == 0) & X["gender"].str.contains("Female"))[0]
    make_display = partial(si.FeatureInfluenceDisplay.from_explainer, explainer, *test_data, row)
    bars = get_bar_widths(make_display(kind="gradient_times_input"))
    assert set(get_bar_widths(make_display())) == {*bars, RESIDUAL_LABEL}
    assert set(bars) == {"age", *(f"{c}_{X[c].iloc[row]}" for c in ("gender", "occupation"))}
    standardized_age = (X["age"].iloc[row] - X["age"].mean()) / X["age"].std(ddof=0)
    assert_allclose(
        bars["age"], explainer.explain_features(*test_data, [row])[0, 0] * standardized_age
    )


def test_duplicate_feature_names_get_separate_bars():
    X, y, X_test, y_test = load_dataset("diabetes")
    transformer = FunctionTransformer(
        lambda X: X[:, :3], feature_names_out=lambda *_: ["a", "b", "a"]
    )
    explainer = si.InfluenceExplainer(make_pipeline(transformer, Ridge())).fit(X, y)
    display = si.FeatureInfluenceDisplay.from_explainer(
        explainer, X_test, y_test, 0, kind="gradient"
    )
    gradient = explainer.explain_features(X_test, y_test, [0])[0]
    assert get_bar_widths(display) == pytest.approx(
        dict(zip(["a [0]", "b", "a [2]"], gradient, strict=True))
    )

    # get_feature_names_out raises for these duplicate output names.
    overlapping_transformer = make_column_transformer(
        (StandardScaler(), [0, 2]), ("passthrough", [2]), verbose_feature_names_out=False
    )
    explainer = si.InfluenceExplainer(make_pipeline(overlapping_transformer, Ridge())).fit(X, y)
    display = si.FeatureInfluenceDisplay.from_explainer(explainer, X_test, y_test, 0)
    assert len(get_bar_widths(display).keys() - {RESIDUAL_LABEL}) == 3


@pytest.mark.parametrize(
    "name, options, attribute_names",
    [
        ("Influence", {}, ["rows", "changes"]),
        ("FeatureInfluence", {"row": 4}, ["shares"]),
        ("FeatureInfluence", {"row": 4, "kind": "gradient"}, ["gradient"]),
        ("Verification", {}, ["actual"]),
        ("RemovalCurve", {"random_state": 0}, ["loss", "random_loss"]),
    ],
)
def test_sample_weight_equals_repeated_test_rows(name, options, attribute_names):
    X, y, X_test, y_test = load_dataset("diabetes")
    explainer, repeat_counts = si.InfluenceExplainer(Ridge()).fit(X, y), np.arange(20) % 4
    make_display = partial(getattr(si, f"{name}Display").from_explainer, explainer, **options)
    weighted = make_display(X_test, y_test, sample_weight=repeat_counts)
    repeated = make_display(X_test.repeat(repeat_counts, axis=0), y_test.repeat(repeat_counts))
    for attribute_name in attribute_names:
        actual = getattr(weighted, attribute_name)
        actual = actual.repeat(repeat_counts, axis=0) if attribute_name == "actual" else actual
        assert_allclose(actual, getattr(repeated, attribute_name), rtol=1e-6)
    with pytest.raises(ValueError, match="sample_weight|[Nn]egative"):
        make_display(X_test, y_test, sample_weight=-repeat_counts)


def test_user_text_is_not_parsed_as_mathtext():
    X, y, _, _ = load_dataset("cancer")
    frame = pd.DataFrame(X[:, :2], [rf"$\bad{i}$" for i in range(len(y))], ["$5-$10", r"$\frac$"])
    labels = np.array(["$5-$10", r"$\oops$"])[y ^ (np.arange(len(y)) % 12 == 0)]
    explainer = si.InfluenceExplainer(
        make_pipeline(StandardScaler(), make_logistic_regression())
    ).fit(frame, labels)
    test_data = frame[:3], labels[:3]
    ax = si.InfluenceDisplay.from_explainer(explainer, frame[:1], labels[:1]).ax_
    bars = [ax.title, *ax.get_yticklabels()]
    features = si.FeatureInfluenceDisplay.from_explainer(
        explainer, *test_data, 0
    ).ax_.get_yticklabels()
    names = si.LabelIssuesDisplay.from_explainer(explainer).texts_
    si.InfluenceDisplay.from_explainer(explainer, frame[:1], labels[:1], image_shape=(1, 2))
    assert {text.get_text() for text in features} == {*frame, RESIDUAL_LABEL}
    assert names and all(
        "$" in t.get_text() and not t.get_parse_math() for t in [*bars, *features[:-1], *names]
    )


def test_feature_heat_map_matches_explain_features():
    display = si.FeatureInfluenceDisplay.from_explainer(
        EXPLAINER, X_test, y_test, 4, image_shape=(8, 8), kind="gradient"
    )
    assert_allclose(
        display.image_.get_array().ravel(), EXPLAINER.explain_features(X_test, y_test, [4])[0]
    )
    product = si.FeatureInfluenceDisplay.from_explainer(
        EXPLAINER, X_test, y_test, 4, image_shape=(8, 8), kind="gradient_times_input"
    )
    assert_allclose(product.image_.get_array().ravel(), display.gradient * product.inputs)
    assert np.count_nonzero(product.inputs) > 20


def get_bar_colors(display):
    return dict(
        zip(
            get_bar_widths(display),
            [to_hex(bar.get_facecolor()) for bar in display.bars_],
            strict=True,
        )
    )


def test_attribution_bars_sum_to_refit_loss_change():
    display = si.FeatureInfluenceDisplay.from_explainer(EXPLAINER, X_test, y_test, 4, k=3)
    bars = get_bar_widths(display)
    expected_change = compute_refit_loss_changes(
        make_logistic_regression(), X, y, X_test, y_test, [[4]]
    ).mean()
    assert_allclose(sum(bars.values()), expected_change, rtol=1e-4)
    assert list(bars)[3:] == [
        f"({np.count_nonzero(display.shares[:-1]) - 3} other features)",
        RESIDUAL_LABEL,
    ]
    assert (
        f"{expected_change:+.2g} ({'helpful' if expected_change > 0 else 'harmful'})"
        in display.ax_.get_title()
    )
    with pytest.raises(ValueError, match="either shares or gradient"):
        si.FeatureInfluenceDisplay(feature_names=["a"]).plot()


def test_trigger_word_of_poisoned_row_has_harmful_color():
    texts, labels = load_docstring_corpus()
    target_index = np.flatnonzero(labels[:20] == "numbers")[0]
    test_data = [f"{texts[target_index]} zorblax"], ["numbers"]
    texts, labels = texts[20:], labels[20:]
    poisoned_indices = np.flatnonzero(labels == "network")[:3]
    for row in poisoned_indices:
        texts[row] += " zorblax"
    model = make_pipeline(TfidfVectorizer(), make_logistic_regression(C=10))
    explainer = si.InfluenceExplainer(model).fit(texts, labels)
    *_, harmful_color = get_bar_colors(
        si.InfluenceDisplay.from_explainer(explainer, *test_data)
    ).values()
    for row in poisoned_indices:
        display = si.FeatureInfluenceDisplay.from_explainer(explainer, *test_data, row)
        bars = get_bar_widths(display)
        assert min(bars, key=bars.get) == "zorblax"
        assert get_bar_colors(display)["zorblax"] == harmful_color


def test_feature_bars_of_most_helpful_row_mostly_have_helpful_color():
    texts, labels = load_docstring_corpus()
    model = make_pipeline(TfidfVectorizer(), make_logistic_regression(C=10))
    explainer = si.InfluenceExplainer(model).fit(texts[20:], labels[20:])
    for test_index in range(5):
        test_data = texts[test_index : test_index + 1], labels[test_index : test_index + 1]
        influence_display = si.InfluenceDisplay.from_explainer(explainer, *test_data, k=1)
        helpful_color, harmful_color = get_bar_colors(influence_display).values()
        display = si.FeatureInfluenceDisplay.from_explainer(
            explainer, *test_data, influence_display.rows[0]
        )
        lengths = np.abs(list(get_bar_widths(display).values()))
        colors = np.array(list(get_bar_colors(display).values()))
        assert colors[0] == helpful_color
        assert lengths[colors == helpful_color].sum() > lengths[colors == harmful_color].sum()


def test_helpful_pixels_are_blue():
    display = si.FeatureInfluenceDisplay.from_explainer(
        EXPLAINER, X_test, y_test, 4, image_shape=(8, 8)
    )
    attributions = EXPLAINER.explain_features(X_test, y_test, [4], kind="share")[0, :-1]
    assert_allclose(display.image_.get_array().ravel(), attributions)
    red, _, blue, _ = display.image_.to_rgba(np.array([attributions.max(), attributions.min()])).T
    assert list(blue > red) == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, coo_array, np.ndarray.tolist])
@pytest.mark.parametrize("n_test", [1, 20])
def test_thumbnails_include_test_images(container, n_test):
    explainer = si.InfluenceExplainer(make_logistic_regression()).fit(container(X), y)
    display = si.InfluenceDisplay.from_explainer(
        explainer, container(X_test[:n_test]), y_test[:n_test], k=2, image_shape=(8, 8)
    )
    expected = X_test[: min(n_test, 2)]
    actual = [image.get_array().ravel() for image in display.test_images_]
    assert_allclose(actual, (expected - expected.min()) / np.ptp(expected))
    caption = f"test: {y_test[0]}" if n_test == 1 else f"test 1 of 20\nlabel {y_test[0]}"
    assert display.test_images_[0].axes.get_title() == caption
    display.figure_.canvas.draw()
    test_box = display.test_images_[0].get_window_extent()
    assert all(test_box.x1 < image.get_window_extent().x0 for image in display.images_)


def test_test_images_argument_supplies_pixels_for_embeddings():
    embed = PCA(10).fit(X).transform
    explainer = si.InfluenceExplainer(make_logistic_regression()).fit(embed(X), y)
    make_display = partial(
        si.InfluenceDisplay.from_explainer, explainer, embed(X_test[:1]), y_test[:1]
    )
    with pytest.raises(ValueError, match="needs image_shape"):
        make_display(test_images=X_test[:1])
    make_display = partial(make_display, k=1, image_shape=(8, 8), X_train=X)
    assert make_display().test_images_ is None
    assert_array_equal(make_display(test_images=X_test[:1]).test_images.ravel(), X_test[0])
    with pytest.raises(ValueError, match="each of 1 test rows"):
        make_display(test_images=X_test)
    with pytest.raises(ValueError, match="image_shape"):
        make_display(test_images=X_test[:1, :9])


def test_verification_display_plots_verify_result():
    display = si.VerificationDisplay.from_explainer(EXPLAINER, X_test[:1], y_test[:1])
    result = EXPLAINER.verify(X_test[:1], y_test[:1])
    assert_allclose(display.scatter_.get_offsets(), np.vstack([result.actual, result.predicted]).T)


def test_verification_display_supports_pipeline_refits():
    X, y, X_test, y_test = load_dataset("diabetes-60")
    explainer = si.InfluenceExplainer(make_pipeline(PCA(3), Ridge())).fit(X, y)
    make_display = partial(
        si.VerificationDisplay.from_explainer, explainer, X_test, y_test, rows=[0, 1]
    )
    pipeline_result = explainer.verify(X_test, y_test, rows=[0, 1], refit="pipeline")
    assert_allclose(make_display(refit="pipeline").actual, pipeline_result.actual)
    assert_allclose(make_display().actual, pipeline_result.actual, rtol=1e-6)


def test_removal_curve_equals_refits():
    display = si.RemovalCurveDisplay.from_explainer(
        EXPLAINER,
        X_test[:10],
        y_test[:10],
        X_test=X_test[10:],
        y_test=y_test[10:],
        n_steps=2,
        random_state=0,
    )
    order = np.argsort(EXPLAINER.explain(X_test[:10], y_test[:10], reduce="mean"))
    _, models = refit_without_groups(
        make_logistic_regression(), X, y, [order[:count] for count in (0, 5, 10)]
    )
    assert_allclose(
        display.line_.get_ydata(),
        [compute_row_losses(model, X_test[10:], y_test[10:]).mean() for model in models],
        rtol=1e-4,
    )
    assert display.random_loss.shape == (3, 3)


def test_removal_curve_weights_ranking_and_evaluation_sets_separately():
    X, y, X_test, y_test = load_dataset("diabetes")
    explainer, weights = si.InfluenceExplainer(Ridge()).fit(X, y), make_sample_weights(y_test)
    make_display = partial(
        si.RemovalCurveDisplay.from_explainer, explainer, X[:5], y[:5], n_steps=1
    )
    display = make_display(
        X_test=X_test, y_test=y_test, sample_weight=[1, 0, 0, 0, 0], sample_weight_test=weights
    )
    order = np.argsort(explainer.explain(X[:1], y[:1])[0])
    _, models = refit_without_groups(Ridge(), X, y, [order[:count] for count in display.n_dropped])
    assert_allclose(
        display.loss,
        [
            np.average(compute_row_losses(model, X_test, y_test), weights=weights)
            for model in models
        ],
    )
    with pytest.raises(ValueError, match="needs X_test"):
        make_display(sample_weight_test=weights)


def test_top_rows_are_annotated_when_none_is_flagged():
    issues = EXPLAINER.label_issues().assign(is_issue=False)
    display = si.LabelIssuesDisplay(issues=issues, n_named=4).plot()
    assert {text.get_text() for text in display.texts_} == set(map(str, issues.index[:4]))

    ax = display.ax_
    ax.set_title("A title of the user's, which is about as wide as the Axes are")
    display.figure_.canvas.draw()
    legend = ax.get_legend().get_window_extent()
    assert not any(legend.overlaps(t.get_window_extent()) for t in [ax.title, *display.texts_])
    assert not legend.count_contains(ax.transData.transform(display.scatter_.get_offsets()))


def test_issues_without_influence_columns_plot_score_by_rank():
    issues = si.find_label_issues([1.1, 1.9, 3.0, 40.0, 5.1, 6.1], [1, 2, 3, 4, 5, 6])
    display = si.LabelIssuesDisplay(issues=issues).plot()
    assert_allclose(display.issues_scatter_.get_offsets(), [[1, issues["score"].max()]])
    legend = [text.get_text() for text in display.ax_.get_legend().get_texts()]
    assert legend == ["not flagged (5)", "flagged (1)"]


@pytest.mark.parametrize(
    "edit_table",
    [
        lambda issues: issues[::-1],
        lambda issues: issues[:0],
        lambda issues: issues[["score", "is_issue"]].astype(object),
        lambda issues: issues.astype({"is_issue": int}),
        lambda issues: issues.convert_dtypes(),
    ],
)
def test_issues_display_accepts_edited_table(edit_table):
    issues = edit_table(si.find_label_issues([1.1, 1.9, 3.0, 40.0, 5.1, 6.1], [1, 2, 3, 4, 5, 6]))
    display = si.LabelIssuesDisplay(issues=issues).plot()
    expected_offsets = [[1, issues["score"][3]]] if len(issues) else []
    assert display.issues_scatter_.get_offsets().tolist() == expected_offsets
    assert len(display.scatter_.get_offsets()) == len(issues) - len(expected_offsets)
    with pytest.raises(ValueError, match="'score' and 'is_issue'"):
        si.LabelIssuesDisplay(issues=issues.drop(columns="score")).plot()


def test_issues_display_marks_flagged_rows():
    explainer = si.InfluenceExplainer(make_logistic_regression()).fit(
        X, np.append(y[10:0:-1], y[10:])
    )
    display = si.LabelIssuesDisplay.from_explainer(explainer)
    issues = explainer.label_issues(influence=True).query("is_issue")
    assert len(issues) > 3
    assert_allclose(display.issues_scatter_.get_offsets()[:, 1], issues["score"])
    display = si.LabelIssuesDisplay.from_explainer(explainer, influence=True)
    assert_allclose(display.issues_scatter_.get_offsets(), issues[["leverage", "loo_loss"]])
    top_position = issues["position"].iloc[0]
    reviewed_display = si.LabelIssuesDisplay.from_explainer(
        explainer, reviewed={top_position: issues["label"].iloc[0]}
    )
    assert top_position not in reviewed_display.issues.query("is_issue").index


def test_lissa_error_decreases_with_depth_and_matches_check():
    explainer = si.InfluenceExplainer(
        make_logistic_regression(), solver=si.LiSSA(depth=100), random_state=0
    ).fit(X, y)
    display = si.LiSSAErrorDisplay.from_explainer(explainer, X_test, y_test, depths=[2, 100])
    assert (
        display.errors[0]
        > display.errors[1]
        == pytest.approx(explainer.check(X_test, y_test).relative_error)
    )
    with pytest.raises(ValueError, match="solver='lissa'"):
        si.LiSSAErrorDisplay.from_explainer(EXPLAINER, X_test, y_test)


def test_feature_display_defaults_to_gradient_for_nonlinear_kernel():
    X, y = np.random.default_rng(0).normal(size=(2, 30, 3))
    explainer = si.InfluenceExplainer(KernelRidge(kernel="rbf")).fit(X, y[:, 0])
    display = si.FeatureInfluenceDisplay.from_explainer(explainer, X[:4], y[:4, 1], 0)
    assert np.array_equal(display.gradient, explainer.explain_features(X[:4], y[:4, 1], [0])[0])
