"""A seeded part of the sweep over every transformer of four libraries."""

import numpy as np
import pytest
import transformer_sweep
from transformer_catalog import LIBRARIES, list_transformer_classes

from skinfluence import InfluenceExplainer

pytestmark = pytest.mark.slow

SEED = 11
# Cheap transformers of each library, with and without a rule.
SWEPT_NAMES = {
    "sklearn": """FunctionTransformer KBinsDiscretizer KNNImputer MinMaxScaler OneHotEncoder
        OrdinalEncoder PCA QuantileTransformer SelectKBest SelectPercentile SimpleImputer
        SplineTransformer TfidfVectorizer VarianceThreshold""",
    "skrub": "SquashingScaler",
    "category_encoders": "CountEncoder",
    "feature_engine": "Winsorizer",
}
CLASSES = [cls for library in LIBRARIES for cls in list_transformer_classes(library)]
DRAW_INDICES = {
    cls.__name__: index
    for index, cls in enumerate(CLASSES)
    if cls.__name__ in SWEPT_NAMES[cls.__module__.partition(".")[0]].split()
}


def run_draw(name):
    _, draw, (outcomes, _) = transformer_sweep.run_draw(SEED, DRAW_INDICES[name], 100, np.inf)
    return draw, [outcome.status for outcome in outcomes]


@pytest.mark.parametrize("name", DRAW_INDICES)
def test_draw_has_no_silent_error_or_crash(name):
    draw, statuses = run_draw(name)
    assert len(statuses) == 3
    assert not {"silent error", "crash"} & set(statuses), str(draw)


def test_sweep_detects_injected_error(monkeypatch):
    explain_prediction = InfluenceExplainer.explain_prediction
    monkeypatch.setattr(
        InfluenceExplainer, "explain_prediction", lambda *args: 1.05 * explain_prediction(*args)
    )
    assert run_draw("MinMaxScaler")[1][0] == "silent error"
