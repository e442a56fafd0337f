"""The manual's recipe for scikit-learn's searches and pipelines on CuPy arrays."""

import re
from pathlib import Path

import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_blr import BLRRegressor
from sklearn_blr.backend import to_host
from sklearn_blr.plots import PredictiveBandDisplay
from tests.tables import make_table

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def scipy_array_api(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")


def test_the_manual_s_search_scores_as_on_the_host(gpu):
    page = Path(__file__).parents[2] / "docs" / "gpu.md"
    (spec,) = re.findall(r"```py\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    exec(spec, names := {})
    search = names["search"]
    expected = clone(search).fit(to_host(names["X"]), to_host(names["y"]))
    assert search.best_index_ == expected.best_index_ == 1
    assert_allclose(*(s.cv_results_["mean_test_score"] for s in (search, expected)), atol=1e-6)


def test_a_band_through_a_pipeline(gpu):
    figure = pytest.importorskip("matplotlib.figure").Figure()

    def band(X, y):
        model = make_pipeline(StandardScaler(), BLRRegressor()).fit(X, y)
        return PredictiveBandDisplay.from_estimator(model, X, feature=0, ax=figure.gca()).mean

    data = make_table("regression", 40, 2)
    with sklearn.config_context(array_api_dispatch=True):
        ours = band(*map(gpu.move, data))
    assert_allclose(ours, band(*data), atol=1e-6)
