"""Partitions reach the checks of the input with their dtypes and masks, from any device."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_blr import BLRClassifier, BLRGaussianMixture, BLRRegressor
from sklearn_blr.backend import resolve_device
from tests.estimators.dask.pieces import AWKWARD, cut, frame_of
from tests.tables import make_table


@pytest.mark.parametrize(
    "dtype", ["datetime64[ns]", "datetime64[ns, UTC]", "timedelta64[ns]", "category", "string"]
)
def test_a_column_that_is_not_numeric_is_refused_before_reading(dtype):
    X, y = make_table("regression")
    numeric = frame_of(X, shop=np.arange(120) % 3)
    frame, reads = numeric.astype({"shop": dtype}), []
    lazy = dd.from_map(lambda _: reads.append(1) or frame, [0], meta=frame[:0])
    fitted = BLRRegressor().fit(numeric, y)
    uses = [BLRGaussianMixture().fit, fitted.predict]
    if dtype not in ("category", "string"):  # A regressor takes these as levels.
        uses.append(lambda X: BLRRegressor().fit(X, y))
    for use in uses:
        with pytest.raises(ValueError, match="'shop'"):
            use(lazy)
    assert not reads


def test_nullable_numbers_are_numeric():
    X, y = make_table("regression")
    frame = frame_of(X, count=np.arange(120) % 3, flag=X[:, 0] > 0)
    nullable = frame.astype({"x0": "Float64", "count": "int64[pyarrow]", "flag": "boolean"})
    ours = BLRRegressor().fit(dd.from_pandas(nullable, 2), y)
    assert_allclose(ours.coef_, BLRRegressor().fit(frame, y).coef_)


@pytest.mark.parametrize("lengths", [None, (45, 75), AWKWARD], ids=str)
def test_masked_entries_are_refused(lengths):
    X, y = make_table("regression")
    masked = np.ma.masked_equal(np.arange(120.0), 100)
    masked = masked if lengths is None else cut(masked, lengths)
    model = BLRRegressor().fit(X, y)
    for use in (BLRRegressor().fit, model.score):
        for columns in ((masked,), (y, masked)):
            with pytest.raises(ValueError, match="masked"):
                use(cut(X), *columns)
    with pytest.raises(ValueError, match="masked"):
        model.predict_dist(cut(X)).cdf(masked).compute()
    with pytest.raises(ValueError, match="masked"):
        model.fit(cut(np.ma.masked_greater(X, 2)), y)


def test_a_missing_label_in_a_list_does_not_become_text():
    X, y = make_table("binary")
    labels = ["ash" if label else "willow" for label in y]
    assert BLRClassifier().fit(cut(X), labels).classes_.tolist() == ["ash", "willow"]
    with pytest.raises(ValueError, match=r"(?i)nan|missing"):
        BLRClassifier().fit(cut(X), [*labels[:-1], np.nan])


@pytest.mark.gpu
def test_y_and_weights_on_a_gpu_that_are_cut_otherwise_than_x():
    if (device := resolve_device("auto", None)).is_host:
        pytest.skip("No GPU, or no CuPy.")
    X, y = make_table("regression")
    weight = 1.0 + np.arange(120) % 3
    lazy = [
        da.from_array(device.move(part), chunks=size, asarray=False)
        for part, size in ((X, 60), (y, 50), (weight, 25))
    ]
    ours, theirs = BLRRegressor().fit(*lazy), BLRRegressor().fit(X, y, weight)
    assert_allclose(ours.coef_, theirs.coef_)
    assert ours.score(*lazy) == pytest.approx(theirs.score(X, y, weight))
    expected = theirs.predict_dist(X).cdf(y)
    assert_allclose(ours.predict_dist(lazy[0]).cdf(lazy[1]).compute(), expected)
