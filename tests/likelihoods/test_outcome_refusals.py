"""A y that its likelihood cannot describe gets an error that names the rows and the way out."""

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from sklearn_blr import BLRClassifier, BLRKalmanRegressor, BLRRegressor
from sklearn_blr.likelihoods import Censored, Likelihood, Ordinal, Tweedie, ZeroInflated

X = np.array([[0.0, 3], [1, 3], [2, 3], [3, 3]])
TIMES, OPEN = np.arange(1.0, 5), np.full(4, np.inf)


class Absolute(Likelihood):
    def loss(self, y, f):
        return abs(y - f)


class Share(Absolute):
    link = "logit"


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        ("binomial", [0, 1, 2, 1], "more successes than trials in row 2.*exposure_col"),
        ("beta", [0.5, 0, 0.2, 1], r"rows 1, 3.*'binomial'.*Censored\('beta'\)"),
        ("weibull", [1, 0, 2, 3], "row 1 has 0.*'tweedie'"),
        ("log_normal", [1, 2, -2, 3], "negative in row 2"),
        ("tweedie", [0, 1, 2, -3], "negative in row 3"),
        (Tweedie(power=2), TIMES, "between 1 and 2.*'gamma'"),
        (ZeroInflated("gamma"), TIMES, "'poisson'"),
        (Censored("poisson"), np.c_[TIMES, TIMES], "'weibull'"),
        (Censored("weibull"), TIMES, "bound"),
        (Censored("weibull"), np.c_[TIMES, [1, 0, 3, 1]], r"rows 1, 3.*not \(time, event\)"),
        (Censored("weibull"), np.c_[TIMES, [1, np.nan, 3, 4]], "NaN in row 1.*numpy.inf"),
        (Censored("weibull"), np.c_[[0, 2, 3, 4], [np.inf, 2, 3, 4]], "open in row 0.*Drop"),
        (Censored("weibull"), np.c_[TIMES, OPEN], "All 4 rows.*on the right.*Add rows"),
        (Censored("gaussian"), np.c_[-OPEN, TIMES], "All 4 rows.*on the left.*Add rows"),
        (Share(), [0, 1, 2, 0.5], "from 0 to 1.*row 2"),
    ],
)
def test_a_regressor_refuses(likelihood, y, message):
    with pytest.raises(ValueError, match=message):
        BLRRegressor(likelihood).fit(X, y)


@pytest.mark.parametrize(
    ("likelihood", "columns", "message"),
    [
        ("binomial", {"exposure_col": 1}, "more successes than trials in row 3. Correct"),
        ("binomial", {"exposure_col": 0}, "positive whole number, but row 0"),
        ("gaussian", {"precision_col": 0}, "positive and finite, but row 0"),
        ("poisson", {"precision_col": 1}, "use exposure_col"),
        (Absolute(), {"offset_col": 1}, "Subtract the offset"),
    ],
)
def test_a_reserved_column_is_refused(likelihood, columns, message):
    with pytest.raises(ValueError, match=message):
        BLRRegressor(likelihood, **columns).fit(X, TIMES)


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        ("ordinal", list("abca"), "unordered text.*ordered categorical"),
        (Ordinal(classes=["a", "b"]), list("abca"), "each label of y once"),
        (Ordinal(cut_points=[1, 0]), [0, 1, 2, 0], "increasing"),
        (Ordinal(cut_points=[0, 1, 2]), [0, 1, 2, 0], "must hold 2 numbers"),
        ("logistic", [0.1, 0.5, 0.25, 1.0], "likelihood='binomial'"),
    ],
)
def test_a_classifier_refuses(likelihood, y, message):
    with pytest.raises(ValueError, match=message):
        BLRClassifier(likelihood).fit(X, y)


def test_an_error_names_its_target():
    with pytest.raises(ValueError, match=r"(?s)negative in row 0.*the target 1"):
        BLRRegressor("poisson").fit(X, np.c_[TIMES, -TIMES])


def test_a_stream_keeps_its_targets():
    with pytest.raises(ValueError, match="Give the same ones"):
        BLRRegressor().partial_fit(X, np.c_[TIMES, TIMES]).partial_fit(X, TIMES)


def test_a_stream_has_no_posterior_while_every_row_is_censored():
    model = BLRRegressor(Censored("log_normal")).partial_fit(X, np.c_[TIMES, OPEN])
    with pytest.raises(NotFittedError, match="censored on the same side"):
        model.predict(X)
    assert np.isfinite(model.partial_fit(X, np.c_[TIMES, TIMES]).predict(X)).all()


@pytest.mark.parametrize("likelihood", ["binomial", Censored("weibull"), ZeroInflated("poisson")])
def test_the_kalman_filter_refuses(likelihood):
    with pytest.raises(ValueError, match=r"BLRKalmanRegressor.*Use"):
        BLRKalmanRegressor(likelihood=likelihood).fit(X, [0, 1, 1, 0])
