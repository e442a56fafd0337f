import pickle

import numpy as np
import pytest
from sklearn import config_context
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.metrics import interval_coverage, log_density_scorer, neg_crps_scorer
from tests.tables import LINE_X, LINE_Y, make_table, unit_regressor


def test_scores_of_a_known_point():
    model = unit_regressor().fit(LINE_X, LINE_Y)
    assert log_density_scorer(model, [[2], [9]], [3, 0], [2, 0]) == pytest.approx(-1.0101, abs=1e-4)
    assert neg_crps_scorer(model, [[2]], [3]) == pytest.approx(-0.2560, abs=1e-4)
    assert interval_coverage([1.1, 1.3, 4.7, 3], model.predict_dist([[2]] * 4), 0.9) == 0.75


@pytest.mark.parametrize("task", ["binary", "softmax"])
def test_a_classifier_s_log_density_is_minus_its_log_loss(task):
    X, y = make_table(task)
    model, weight = BLRClassifier().fit(X, y), np.arange(len(y))
    expected = -log_loss(y, model.predict_proba(X), sample_weight=weight)
    assert log_density_scorer(model, X, y, weight) == pytest.approx(expected)
    with pytest.raises(TypeError, match="log_density_scorer"):
        neg_crps_scorer(model, X, y)


@pytest.mark.parametrize("several", [True, False])
@pytest.mark.parametrize("routing", [True, False])
def test_a_search_gives_the_scorers_their_weights(routing, several):
    X, y = make_table("regression")
    weight, train, test = np.linspace(0.1, 5, len(y)), np.arange(60), np.arange(60, 120)
    fitted = BLRRegressor().fit(X[train], y[train], weight[train])
    expected = np.average(fitted.predict_dist(X[test]).logpdf(y[test]), weights=weight[test])
    scoring = (
        {"score": log_density_scorer, "crps": neg_crps_scorer} if several else log_density_scorer
    )
    with config_context(enable_metadata_routing=routing):
        model = BLRRegressor().set_fit_request(sample_weight=True) if routing else BLRRegressor()
        search = GridSearchCV(
            model, {}, scoring=scoring, cv=[(train, test)], refit=several and "score"
        )
        search.fit(X, y, sample_weight=weight)
    assert pickle.loads(pickle.dumps(search)).cv_results_["mean_test_score"] == pytest.approx(
        [expected]
    )
