"""Input that a conversion to NumPy would turn into plausible, wrong numbers."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from sklearn_blr import (
    BLRClassifier,
    BLRGaussianMixture,
    BLRKalmanRegressor,
    BLRRegressor,
    leave_one_out,
)
from sklearn_blr.metrics import interval_coverage, log_density_scorer
from tests.tables import make_table, streamed

SHOPS, DAYS = [10, 20, 30] * 2, [datetime.date(2020, 1, day) for day in range(1, 7)]
DIGITS, TARGET = list(map(str, SHOPS)), np.arange(6.0)
DATES = pd.Series(DAYS)
CATEGORIES = ("category", "Categorical", "Enum", "object", "str", "String")
NOT_NUMERIC = [
    pd.Series(SHOPS, dtype="category"),
    pd.Series(DIGITS),
    pd.Series(DIGITS, dtype=object),
    pd.Series([10, "20", 30] * 2),
    DATES,
    pd.Series(pd.to_datetime(DAYS)),
    pd.Series(pd.to_timedelta(SHOPS, "s")),
    pd.Series(pd.period_range("2020", periods=6)),
    pl.Series(DAYS),
    pl.Series(DAYS).cast(pl.Datetime),
    pl.Series(SHOPS).cast(pl.Duration),
    pl.Series(SHOPS).cast(pl.Time),
    pl.Series(DIGITS),
    pl.Series(DIGITS, dtype=pl.Categorical),
    pl.Series(DIGITS, dtype=pl.Enum(DIGITS[:3])),
]


def frame_with(column):
    library = pl if isinstance(column, pl.Series) else pd
    return library.DataFrame({"size": TARGET**2, "shop": column})


@pytest.mark.parametrize("column", NOT_NUMERIC, ids=lambda column: str(column.dtype))
def test_a_column_that_is_no_number_is_never_read_as_one(column):
    X, fitted = frame_with(column), BLRRegressor().fit(frame_with(pd.Series(SHOPS)), TARGET)
    supervised = [
        lambda: BLRRegressor().fit(X, TARGET),
        lambda: BLRClassifier().partial_fit(X, TARGET > 2),
    ]
    refused = [lambda: BLRGaussianMixture().fit(X), lambda: fitted.predict(X)]
    if is_category := str(column.dtype).startswith(CATEGORIES) and column is not DATES:
        assert all("shop[10]" in call().coef_names_ for call in supervised)
    for call in refused + supervised * (not is_category):
        with pytest.raises(ValueError, match="Column 'shop' of X is not numeric"):
            call()


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(SHOPS, dtype=object),
        pd.Series(SHOPS, dtype="Int64"),
        pd.Series(map(Decimal, SHOPS)),
        pl.Series(SHOPS, dtype=pl.UInt8),
        pl.Series(list(map(Decimal, SHOPS))),
    ],
    ids=lambda column: str(column.dtype),
)
def test_numbers_of_any_type_are_taken(column):
    expected = BLRRegressor().fit(np.c_[TARGET**2, SHOPS], TARGET).coef_
    assert_allclose(BLRRegressor().fit(frame_with(column), TARGET).coef_, expected)


def test_digits_in_an_array_of_objects_are_text():
    with pytest.raises(ValueError, match="Column 1 of X is not numeric"):
        BLRRegressor().fit(np.array([SHOPS, DIGITS], dtype=object).T, TARGET)


@pytest.mark.parametrize("dates", [DAYS, pd.to_datetime(DAYS), pd.to_timedelta(SHOPS, "s")])
def test_dates_in_a_list_of_rows_are_refused(dates):
    with pytest.raises(ValueError, match=r"Column 1 of X is not numeric.*Convert dates"):
        BLRRegressor().fit([[1.0, date] for date in dates], TARGET)


@pytest.mark.parametrize("value", [pd.NA, pd.Period("2020")])
def test_other_objects_in_a_list_of_rows_are_refused(value):
    with pytest.raises(TypeError, match="Column 1 of X is not numeric"):
        BLRRegressor().fit([[1.0, value]] * 6, TARGET)


@pytest.mark.parametrize(
    "y",
    [
        DAYS,
        pl.Series(DAYS),
        pl.Series(SHOPS).cast(pl.Duration),
        pd.to_datetime([*DAYS[1:], None]),
        pd.to_datetime(DAYS, utc=True),
    ],
)
def test_dates_are_no_target_anywhere(y):
    X = TARGET[:, None]
    model = BLRRegressor().fit(X, SHOPS)
    dist = model.predict_dist(X)
    for call in (
        lambda: model.fit(X, y),
        lambda: model.score(X, y),
        lambda: dist.logpdf(y),
        lambda: dist.cdf(y),
        lambda: dist.crps(y),
        lambda: interval_coverage(y, dist),
        lambda: BLRKalmanRegressor().fit(X, y),
    ):
        with pytest.raises(ValueError, match="Convert dates and times to numbers"):
            call()


def test_durations_are_no_sample_weights():
    with pytest.raises(ValueError, match="sample_weight has dtype timedelta"):
        BLRRegressor().fit(TARGET[:, None], TARGET, pd.to_timedelta(SHOPS, "s"))


def test_masked_entries_are_refused_everywhere():
    X, y = make_table("regression")
    model, hidden = BLRRegressor().fit(X, y), np.arange(len(y)) == 7
    masked_y = np.ma.array(y, mask=hidden)
    masked_X = np.ma.array(X, mask=hidden[:, None] & (np.arange(4) == 2))
    for name, call in [
        ("X", lambda: model.fit(masked_X, y)),
        ("X", lambda: model.predict(masked_X)),
        ("y", lambda: model.fit(X, masked_y)),
        ("y", lambda: model.partial_fit(X, masked_y)),
        ("y", lambda: model.score(X, masked_y)),
        ("y", lambda: model.predict_dist(X).logpdf(masked_y)),
        ("y", lambda: log_density_scorer(model, X, masked_y)),
        ("y", lambda: leave_one_out(model, X, masked_y)),
        ("y", lambda: BLRClassifier().fit(X, masked_y > 3)),
        ("sample_weight", lambda: model.fit(X, y, masked_y**2)),
        ("sample_weight", lambda: model.score(X, y, masked_y**2)),
    ]:
        with pytest.raises(ValueError, match=f"^{name} has masked entries, the first in row 7"):
            call()


def test_a_mask_that_hides_nothing_is_harmless():
    X, y = make_table("regression")
    model = BLRRegressor().fit(np.ma.array(X), np.ma.array(y, mask=False))
    assert_allclose(model.coef_, BLRRegressor().fit(X, y).coef_)


@pytest.mark.parametrize("missing", [np.nan, None, pd.NA, 3])
def test_a_missing_label_in_a_list_is_no_class(missing):
    X, labels = TARGET[:, None], ["a", "b", "a", "b", "a", missing]
    with pytest.raises(ValueError, match="missing labels"):
        BLRClassifier().fit(X, labels)
    with pytest.raises(ValueError, match="missing labels"):
        BLRClassifier().partial_fit(X[:2], labels[:2], classes=labels)
    model = BLRClassifier().fit(X[:4], labels[:4])
    with pytest.raises(ValueError, match="missing labels"):
        model.score(X, labels)
    with pytest.raises(ValueError, match="missing labels"):
        model.predict_dist(X).logpdf(labels)


def test_too_many_classes_are_refused_before_x_is_read():
    with pytest.raises(ValueError, match="limited to 10,000 classes"):
        BLRClassifier().partial_fit([[0.0]], [0], classes=np.arange(10**6))
    with pytest.raises(ValueError, match="3,000 classes in 3,000 rows"):
        BLRClassifier().fit(np.full((3000, 2), np.nan), np.arange(3000))


def test_an_identifier_is_refused_as_a_first_batch_s_labels():
    with pytest.raises(ValueError, match=r"3,000 classes in 3,000 rows.*give them as `classes`"):
        BLRClassifier().partial_fit(np.zeros((3000, 2)), np.arange(3000))


def test_classes_are_counted_first_and_without_their_repeats():
    X, y = make_table("binary")
    model = BLRClassifier().partial_fit(X, y, classes=np.tile([0, 1], 10_000))
    assert model.classes_.tolist() == [0, 1]
    with pytest.raises(ValueError, match="limited to 10,000 classes"):
        BLRClassifier().partial_fit(X, y, classes=np.arange(20_000) + 0.5)


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t", "heteroscedastic"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_float32_rows_do_not_round_a_large_target(likelihood, is_stream):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1000, 1)).astype(np.float32)
    y, model = 1e9 + X[:, 0].astype(float) + rng.standard_normal(1000), BLRRegressor(likelihood)
    model = streamed(model, X, y, 500) if is_stream else model.fit(X, y)
    assert interval_coverage(y, model.predict_dist(X), 0.9) == pytest.approx(0.9, abs=0.03)
    assert np.std(y - model.predict(X)) == pytest.approx(1, abs=0.1)
    assert np.std(model.sample_y(X[:1], 500, 0)) == pytest.approx(1, abs=0.2)
    assert model.intercept_ - 1e9 == pytest.approx(
        np.mean(y - 1e9 - model.coef_ * X[:, 0]), abs=0.05
    )
    assert model.fit(X, y - 1e9).predict(X).dtype == np.float32


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_float32_rows_with_a_target_beyond_float32(unit):
    X, y = make_table("regression")
    X = X.astype(np.float32)
    expected = BLRRegressor().fit(X, y).predict(X)
    assert_allclose(BLRRegressor().fit(X, unit * y).predict(X) / unit, expected, atol=1e-5)
