"""Rows as text, tables and images."""

import base64
import io
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.image import imread
from reviewing import get_visible_html, get_visible_text
from scipy import sparse

from skinfluence import ReviewWidget

HTML_MARKUP = '<i title="x">a & b</i>'


def make_review(X, **options):
    """Build a review of the six rows of `X`, in which the row at index 3 is shown first."""
    y = [1.1, 1.9, 3.0, 40.0, 5.1, 6.1]
    return ReviewWidget.from_predictions(y, [1, 2, 3, 4, 5, 6], X, **options)


def get_table_cells(review):
    return re.findall(r"<th[^>]*>(.*?)</th><td[^>]*>(.*?)</td>", get_visible_html(review))


def get_image_pixels(review):
    png = base64.b64decode(re.search(r'base64,([^"]*)', get_visible_html(review))[1])
    return imread(io.BytesIO(png))[..., :3]


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pl.Series])
def test_document_is_rendered_as_text(container):
    review = make_review(container(["a", "b", "c", "two\nlines", "e", "f"]))
    assert "two\nlines" in get_visible_text(review)
    assert not get_table_cells(review)


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_dataframe_row_preserves_column_dtypes(frame_class):
    X = frame_class({"id": [10**17 + k for k in range(6)], "price": [1234567.8] * 3 + [1 / 3] * 3})
    assert get_table_cells(make_review(X)) == [("id", "100000000000000003"), ("price", "0.333333")]


def test_sparse_row_shows_only_nonzero_entries():
    assert get_table_cells(make_review(sparse.coo_matrix(2 * np.eye(6)))) == [("3", "2")]


def test_large_rows_are_truncated():
    assert "and 9,500 more columns" in get_visible_text(make_review(np.ones((6, 10_000))))
    assert len(get_visible_html(make_review(["word " * 100_000] * 6))) < 25_000


def test_grayscale_and_color_images_render_expected_pixels():
    gray_images = np.tile([0, 16, 16, 16, 0, np.nan], (6, 1))
    assert get_image_pixels(make_review(gray_images, image_shape=(2, 3)))[..., 0].tolist() == [
        [1, 0, 0],
        [0, 1, 1],
    ]
    color_images = np.arange(72, dtype=np.uint8).reshape(6, 2, 2, 3)
    actual = get_image_pixels(make_review(color_images, image_shape=(2, 2, 3)))
    np.testing.assert_allclose(255 * actual, color_images[3], atol=1)


@pytest.mark.parametrize("shape", [(2, 2), (6,), (1, 3, 2), (-2, -3)])
def test_invalid_image_shape_is_rejected(shape):
    with pytest.raises(ValueError, match="image_shape"):
        make_review(np.ones((6, 6)), image_shape=shape)


def test_html_markup_is_escaped():
    index = [f"{HTML_MARKUP}{k}" for k in range(6)]
    table_review = make_review(pd.DataFrame({HTML_MARKUP: [HTML_MARKUP] * 6}, index))
    for review, expected_count in ((make_review([HTML_MARKUP] * 6), 1), (table_review, 3)):
        assert "<i " not in get_visible_html(review)
        assert get_visible_text(review).count(HTML_MARKUP) == expected_count
