import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import config_context
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from sklearn_blr import BLRClassifier, BLRRegressor, predict_dist, summary
from sklearn_blr.metrics import log_density_scorer
from tests.tables import LINE_X, LINE_Y, make_table, unit_regressor


def search(model, grid, **keywords):
    return GridSearchCV(
        model, grid, cv=2, scoring=log_density_scorer, error_score="raise", **keywords
    )


@pytest.mark.parametrize("routing", [True, False])
@pytest.mark.parametrize("steps", [(), ("passthrough",), (StandardScaler(with_std=False),)])
def test_intervals_come_through_any_nesting(steps, routing):
    with config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(*steps, unit_regressor())
        outer = search(pipeline, {"blrregressor__learning_rate": [0.5, 1.0]}).fit(LINE_X, LINE_Y)
        inner = make_pipeline(*steps, search(unit_regressor(), {})).fit(LINE_X, LINE_Y)
        for model in (outer, inner, FrozenEstimator(outer), make_pipeline(FrozenEstimator(inner))):
            assert_allclose(predict_dist(model, [[2]]).interval(0.9), [[1.198], [4.802]], atol=1e-3)
            assert summary(model)["feature"].tolist() == ["x0", "intercept"]


def test_a_frame_ends_in_a_named_table():
    X, y = make_table("softmax")
    frame = pd.DataFrame({"age": X[:, 0], "town": np.where(X[:, 1] > 0, "<b>", "york")})
    prepare = ColumnTransformer(
        [("n", StandardScaler(), ["age"]), ("c", OneHotEncoder(), ["town"])]
    )
    pipeline = make_pipeline(
        make_pipeline(prepare, StandardScaler()), StandardScaler(), BLRClassifier(solver="von")
    )
    model = search(pipeline, {"blrclassifier__learning_rate": [0.5, 1.0]})
    result = summary(model.fit(frame, np.array(["a", "b", "c"])[y]), coverage=0.8)
    table, final = pd.DataFrame(result), model.best_estimator_[-1]
    assert table.columns.tolist() == ["class", "feature", "mean", "std", "low", "high"]
    assert table["feature"].tolist() == ["n__age", "c__town_<b>", "c__town_york", "intercept"] * 3
    assert table["class"].tolist() == list("aaaabbbbcccc")
    assert_allclose(table["mean"], np.column_stack([final.coef_, final.intercept_]).ravel())
    assert_allclose(table["std"], np.column_stack([final.coef_std_, final.intercept_std_]).ravel())
    assert_allclose(
        [table["low"], table["high"]], stats.norm(table["mean"], table["std"]).interval(0.8)
    )
    assert str(result).splitlines()[1].split()[:3] == ["a", "n__age", f"{final.coef_[0, 0]:.4g}"]
    assert "<b>" not in result._repr_html_()


def test_a_learnt_noise_makes_the_weights_intervals_student_t():
    X, y = make_table("regression", 12, 2)
    table = summary(BLRRegressor(prior_precision=0, fit_intercept=False).fit(X, y + 3000 * X[:, 0]))
    assert table["feature"].tolist() == ["x0", "x1"]
    dof = 12 - 2 - 2 / 4  # The noise's prior takes twice its shape.
    half_width = stats.t(dof).ppf(0.975) * np.sqrt((dof - 2) / dof) * table["std"]
    assert_allclose(table["high"] - table["mean"], half_width, rtol=1e-5)


@pytest.mark.parametrize("wrapper", [FixedThresholdClassifier, TunedThresholdClassifierCV])
def test_a_decision_threshold_is_reached_through(wrapper):
    frame = pd.DataFrame({"x": np.arange(20.0)})
    model = wrapper(make_pipeline(StandardScaler(), BLRClassifier()))
    with pytest.raises(NotFittedError):
        summary(model)
    model.fit(frame, np.arange(20) % 7 < np.arange(20) / 3)
    assert_allclose(predict_dist(model, frame).mean(), model.predict_proba(frame))
    assert summary(model)["feature"].tolist() == ["x", "intercept"]
    assert str(summary(FixedThresholdClassifier(model.estimator_))) == str(summary(model))


def test_a_step_that_cannot_name_its_output_gives_numbered_features():
    frame = pd.DataFrame(LINE_X, columns=["x"])
    model = make_pipeline(FunctionTransformer(lambda X: np.hstack([X, X])), BLRRegressor())
    assert summary(model.fit(frame, LINE_Y))["feature"].tolist() == ["x0", "x1", "intercept"]


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (BLRRegressor(), NotFittedError, "not fitted"),
        (search(BLRRegressor(), {}), NotFittedError, "not fitted"),
        (search(BLRRegressor(), {}, refit=False).fit(LINE_X, LINE_Y), ValueError, "refit=True"),
        (make_pipeline(Ridge()).fit(LINE_X, LINE_Y), TypeError, "got Ridge"),
        (TransformedTargetRegressor(BLRRegressor()).fit(LINE_X, LINE_Y), TypeError, "quantiles="),
    ],
)
def test_what_has_no_distribution_says_why(model, error, message):
    with pytest.raises(error, match=message):
        predict_dist(model, LINE_X)
