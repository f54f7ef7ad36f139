"""Digests are part of the review log's format: they hash each value's canonical text."""

from hashlib import sha256

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from skinfluence._widget.digests import compute_digest


@pytest.mark.parametrize(
    ("values", "canonical_text"),
    [
        ([0, 0.0, -0.0, np.False_], "0\x1f0\x1f0\x1f0"),
        ([1 / 3, np.float32(1 / 3)], "0.333333\x1f0.333333"),
        (["label", None, np.nan], "label\x1f\x1f"),
    ],
    ids=["zeros", "precision", "missing"],
)
def test_version_1_digest_is_sha256_prefix_of_canonical_text(values, canonical_text):
    assert compute_digest(values, 1) == sha256(canonical_text.encode()).hexdigest()[:16]


def test_version_2_digest_is_sha256_prefix_of_canonical_text():
    values = [-0.0, np.True_, 10**17 + 1, 1 / 3, 1e8 + 0.25, "é", None, np.nan, pd.NA, [1, [2.0]]]
    text = r'[0,1,100000000000000001,0.333333343,100000000.25,"\u00e9",null,null,null,[1,[2]]]'
    assert compute_digest(values, 2) == sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (10**8 + 1, 10**8 + 2),
        (1e7 + 1, 1e7 + 2),
        ("1", 1),
        ("", None),
        (np.arange(5000), np.arange(5000) * (np.arange(5000) != 2500)),
        (Image.new("L", (2, 2), 0), Image.new("L", (2, 2), 1)),
    ],
)
def test_version_2_digest_distinguishes_values(first, second):
    assert compute_digest([first], 2) != compute_digest([second], 2)


def test_version_2_digest_ignores_dtype_and_identity():
    first = [1 / 3, 7, Image.new("RGB", (2, 2), 5), {"a": 1, "b": 2}, object()]
    second = [np.float32(1 / 3), 7.0, Image.new("RGB", (2, 2), 5), {"b": 2, "a": 1}, object()]
    assert compute_digest(first, 2) == compute_digest(second, 2)
