"""What is fitted is what is reported, whatever is set afterwards."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from sklearn.base import clone

from sklearn_blr import BLRClassifier, BLRRegressor, leave_one_out, priors, summary
from sklearn_blr.likelihoods import Gaussian, StudentT
from sklearn_blr.solvers import VON
from tests.tables import TASKS, estimator_for, make_table, mean_and_std, posterior_gap, streamed

LATER = {
    "likelihood": "hinge",
    "hidden_layer_sizes": 3,
    "activation": "relu",
    "prior": "horseshoe",
    "prior_precision": 1e4,
    "solver": VON(n_points=16),
    "covariance_type": "diag",
    "learning_rate": -1,
    "temperature": 10,
    "batch_size": 2,
    "max_iter": 1,
    "tol": 5,
    "fit_intercept": False,
    "standardize": False,
    "half_life": 3,
    "class_weight": {0: 50},
    "calibration": None,
    "terms": "none",
    "exposure_col": 0,
    "offset_col": 1,
    "precision_col": 2,
    "warm_start": True,
    "random_state": 1,
    "verbose": True,
    "device": "cuda",
}


def answers(model, X, y):
    return [
        mean_and_std(model, X),
        dict(summary(model)),
        leave_one_out(model, X, y),
        model.score(X, y),
    ]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("task", [*TASKS, "poisson"])
def test_no_answer_reads_a_parameter_that_was_set_after_the_fit(task, is_stream):
    X, y = make_table(task)
    model = estimator_for(task, temperature=2)
    if task == "binary":
        model.set_params(class_weight={1: 2.0})
    model = streamed(model, X, y, 60) if is_stream else model.fit(X, y)
    expected = answers(pickle.loads(pickle.dumps(model)), X, y)
    model.set_params(**{name: LATER[name] for name in model.get_params(deep=False)})
    assert_equal(answers(model, X, y), expected)
    assert_equal(answers(pickle.loads(pickle.dumps(model)), X, y), expected)


def test_a_margin_gives_no_probabilities_after_the_likelihood_is_set():
    model = BLRClassifier("hinge").fit(*make_table("hinge")).set_params(likelihood="logistic")
    assert not hasattr(model, "predict_proba")


@pytest.mark.parametrize(
    ("likelihood", "parameters"),
    [
        (Gaussian(1.0), {}),
        (Gaussian(1.0), {"covariance_type": "diag"}),
        (Gaussian(1.0), {"hidden_layer_sizes": 2, "random_state": 0}),
        (StudentT(100.0, 1.0), {}),
    ],
)
def test_a_scale_that_is_set_in_mid_stream_is_the_one_in_use(likelihood, parameters):
    X, y = make_table("regression")
    model = BLRRegressor(clone(likelihood), **parameters).fit(X, y)
    model.set_params(likelihood__scale=50.0).partial_fit(X[:1], y[:1])
    assert model.likelihood_.scale == 50
    assert model.predict_dist(X[:1]).std()[0] == pytest.approx(50, rel=0.05)


def test_an_undetermined_stream_has_no_coefficients_yet():
    X, y = make_table("regression")
    model = BLRRegressor(prior_precision=0).partial_fit(X[:2], y[:2])
    assert not hasattr(model, "coef_")
    with pytest.raises(ValueError, match="do not determine"):
        model.predict(X)
    assert hasattr(model.partial_fit(X[2:], y[2:]), "coef_")


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("max_iter", [1, 2, 5])
@pytest.mark.parametrize("prior", ["gaussian", "ard", "horseshoe", priors.Gaussian([0, 0, 1, 1])])
@pytest.mark.parametrize("task", ["regression", "binary", "student_t"])
def test_max_iter_bounds_n_iter(task, prior, max_iter):
    model = estimator_for(task, prior=prior, max_iter=max_iter).fit(*make_table(task))
    assert 1 <= model.n_iter_ <= max_iter


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize(
    "parameters",
    [
        {"hidden_layer_sizes": 3},
        {"hidden_layer_sizes": (3, 2), "solver": "ivon", "max_iter": 20},
        {"hidden_layer_sizes": 3, "prior": "ard"},
        {"hidden_layer_sizes": 3, "prior": priors.Gaussian(["a", "a", "b", None])},
        {"prior": priors.Gaussian(["a", "a", "b", None]), "solver": "von"},
    ],
)
@pytest.mark.parametrize("task", ["regression", "binary"])
def test_a_learnt_prior_can_be_given_back(task, parameters, standardize):
    X, y = make_table(task)
    X = X * [1, 2, 3, 4]
    learnt = estimator_for(task, random_state=0, standardize=standardize, **parameters).fit(X, y)
    given = clone(learnt).set_params(prior_precision=learnt.prior_precision_)
    if given.prior == "ard":
        given.set_params(prior="gaussian")
    given = pickle.loads(pickle.dumps(given.fit(X, y)))
    assert_equal(given.prior_precision_, learnt.prior_precision_)
    assert_allclose(*(model._result.mode.prior.precisions for model in (given, learnt)))
    if not given.hidden_layer_sizes:
        assert posterior_gap(given, learnt) < 0.05


@pytest.mark.parametrize(
    ("sizes", "precisions"),
    [
        ((), {"layer_1": 1.0}),
        (3, {"layer_1": 1.0}),
        (3, {"layer_1": [1.0, 2.0], "biases_1": 1.0, "layer_2": 1.0}),
        (3, {"layer_1": 1.0, "biases_1": 1.0, "layer_2": 1.0, "layer_3": 1.0}),
        (3, {"layer_1": 1.0, "biases_1": -1.0, "layer_2": 1.0}),
    ],
)
def test_a_dict_of_precisions_must_match_the_model(sizes, precisions):
    with pytest.raises(ValueError, match="prior_precision"):
        BLRRegressor(hidden_layer_sizes=sizes, prior_precision=precisions).fit(
            *make_table("regression")
        )


@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_numpy_s_global_seed_makes_results_repeat():
    X, y = make_table("regression")

    def run(seed):
        np.random.seed(seed)  # noqa: NPY002
        model = BLRRegressor(hidden_layer_sizes=2, max_iter=3).fit(X, y)
        return np.r_[model.predict(X), model.sample_y(X)[:, 0], model.posterior_.sample()[0]]

    assert_equal(run(0), run(0))
    assert np.all(run(0) != run(1))


def test_a_fit_that_draws_nothing_leaves_the_global_state_alone():
    np.random.seed(0)  # noqa: NPY002
    BLRClassifier().fit(*make_table("binary"))
    assert np.random.random() == np.random.RandomState(0).random()  # noqa: NPY002


@pytest.mark.parametrize(("n_rows", "n_features"), [(9, 2), (9, 300)])
def test_draws_of_the_weights_have_the_summary_s_intervals(n_rows, n_features):
    X, y = make_table("regression", n_rows, n_features)
    model = BLRRegressor(prior_precision=1e-2 * n_features**2).fit(X, y)
    table, draws = summary(model, 0.99), model.posterior_.sample(200_000 // n_features + 20_000, 0)
    widths = np.subtract(*np.quantile(draws[:, -3:], [0.995, 0.005], axis=0))
    assert_allclose(widths, (table["high"] - table["low"])[-3:], rtol=0.06)
