"""`TermDisplay` draws the model's own numbers."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from sklearn_blr import BLRRegressor, summary
from sklearn_blr.plots import TermDisplay
from tests.terms.simulated import school_terms, schools

X, y = schools()
X = X.replace({"s0": r"$\nothing$"})


@pytest.fixture(scope="module")
def model():
    return BLRRegressor(terms=school_terms()).fit(X, y)


def test_a_curve_is_the_centred_prediction(model):
    display = TermDisplay.from_estimator(model, "age", grid=X["age"], ax=Figure().gca())
    predicted = model.predict(X.assign(hours=0.0, school="s1", treated="no"))
    assert_allclose(display.mean[0], predicted - predicted.mean(), atol=1e-9)
    assert np.all((display.low < display.mean) & (display.mean < display.high))


@pytest.mark.parametrize(("term", "suffix"), [("school", ""), ("school: hours", ": hours")])
def test_levels_have_the_intervals_of_the_summary_and_plain_names(model, term, suffix):
    display, table = TermDisplay.from_estimator(model, term, ax=Figure().gca()), summary(model)
    rows = [list(table["feature"]).index(f"school[{name}]{suffix}") for name in display.grid[0]]
    assert_allclose([display.low[0], display.high[0]], [table["low"][rows], table["high"][rows]])
    display.figure_.draw_without_rendering()  # As mathematics, the first level's name is an error.


def test_an_unknown_term_is_refused(model):
    with pytest.raises(ValueError, match="'height' names no term"):
        TermDisplay.from_estimator(model, "height")
