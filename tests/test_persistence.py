import copy
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from sklearn_blr import (
    BLRClassifier,
    BLRExpertAggregator,
    BLRGaussianMixture,
    BLRHiddenMarkovModel,
    BLRKalmanRegressor,
    BLRMixtureOptimizer,
    BLRRegressor,
    load,
    priors,
    save,
    summary,
)
from sklearn_blr.likelihoods import Gaussian, Likelihood
from sklearn_blr.solvers import VON
from tests.tables import (
    MINIBATCH_SOLVERS,
    TASKS,
    estimator_for,
    make_table,
    mean_and_std,
    posterior_gap,
)

DATA = Path(__file__).parent / "data"


@pytest.fixture(params=["save", "pickle"])
def round_trip(request, tmp_path):
    def through_a_file(model):
        save(model, tmp_path / "model")
        return load(tmp_path / "model")

    return through_a_file if request.param == "save" else lambda m: pickle.loads(pickle.dumps(m))


@pytest.mark.parametrize("covariance_type", ["full", "block", "diag"])
@pytest.mark.parametrize("task", TASKS)
def test_a_model_comes_back_whole(round_trip, task, covariance_type):
    X, y = make_table(task)
    X = pd.DataFrame(X, columns=["a", "b", "c", "é"], dtype="float32")
    y = y if task == "regression" else pd.Series(np.array(["x", "y", "z"])[y])
    model = estimator_for(task, covariance_type=covariance_type).fit(X, y)
    loaded = round_trip(model)
    assert vars(loaded).keys() == vars(model).keys()
    assert_equal(loaded.__getstate__(), model.__getstate__())
    assert_equal(mean_and_std(loaded, X), mean_and_std(model, X))
    assert_equal(dict(summary(loaded)), dict(summary(model)))
    assert loaded.coef_.dtype == np.float32
    assert loaded.set_params(warm_start=True).fit(X, y).n_iter_ <= 2


@pytest.mark.filterwarnings("ignore:The fit did not converge", "ignore:.*learns no posterior")
@pytest.mark.parametrize("sizes", [(), (4, 3)])
@pytest.mark.parametrize("solver", ["gauss_newton", *MINIBATCH_SOLVERS])
@pytest.mark.parametrize("task", ["regression", "softmax"])
def test_every_solver_s_model_comes_back_whole(round_trip, task, solver, sizes):
    X, y = make_table(task)
    model = estimator_for(task, solver=solver, hidden_layer_sizes=sizes, max_iter=3).fit(X, y)
    loaded = round_trip(model)
    assert vars(loaded).keys() == vars(model).keys()
    assert loaded.get_params() == model.get_params()
    assert_equal(loaded.__getstate__(), model.__getstate__())
    assert_equal(mean_and_std(loaded, X), mean_and_std(model, X))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("parameters", "n_features"),
    [
        ({"likelihood": "negative_binomial", "exposure_col": 0}, 3),
        ({"likelihood": "heteroscedastic", "prior": "ard"}, 3),
        ({"likelihood": "student_t", "prior": priors.Gaussian([None, "a", 2])}, 3),
        ({"prior": "horseshoe"}, 300),
    ],
)
def test_other_likelihoods_priors_and_shapes_come_back_whole(
    round_trip, parameters, n_features, container
):
    rng = np.random.default_rng(0)
    X = rng.uniform(0.5, 2, (40, n_features))
    X, y = container(X), rng.poisson(np.exp(2 * X[:, 1]))
    model = BLRRegressor(**parameters).fit(X, y)
    loaded = round_trip(model)
    assert_equal(loaded.__getstate__(), model.__getstate__())
    assert_equal(mean_and_std(loaded, X), mean_and_std(model, X))
    assert_equal(loaded.prior_precision_, model.prior_precision_)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("task", TASKS)
def test_a_stream_goes_on_as_if_it_had_never_been_stored(round_trip, task, container):
    X, y = make_table(task, 330)
    X, model = container(X), estimator_for(task, half_life=500)
    model.partial_fit(X[:300], y[:300]).partial_fit(X[300:305], y[300:305])
    loaded = round_trip(model)
    assert_equal(mean_and_std(loaded, X), mean_and_std(model, X))
    gap = posterior_gap(*(each.partial_fit(X[305:], y[305:]) for each in (loaded, model)))
    assert gap < (1e-6 if task == "regression" else 0.2)


def test_a_stream_whose_weights_are_still_undetermined_comes_back(round_trip):
    X, y = make_table("regression")
    loaded = round_trip(BLRRegressor(prior_precision=0).partial_fit(X[:2], y[:2]))
    with pytest.raises(ValueError, match="do not determine"):
        loaded.predict(X)
    assert_allclose(loaded.partial_fit(X[2:], y[2:]).coef_, clone(loaded).fit(X, y).coef_)


@pytest.mark.parametrize("wrap", [clone, BLRMixtureOptimizer])
def test_save_stores_the_labels_that_a_function_gave(tmp_path, wrap):
    X, y = make_table("regression")
    X = pd.DataFrame(X, columns=["a1", "a2", "b1", "b2"])
    model = wrap(BLRRegressor(prior=priors.Gaussian(lambda name: name[0]))).fit(X, y)
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert getattr(loaded, "estimator", loaded).prior.groups == ["a", "a", "b", "b"]
    assert_equal(clone(loaded).fit(X, y).coef_, model.coef_)


@pytest.mark.parametrize("seed", [np.random.RandomState, np.random.default_rng, np.int64])
def test_parameters_come_back_as_they_were(round_trip, seed):
    model = BLRClassifier(
        prior=priors.Gaussian(),
        solver=VON(n_points=64),
        prior_precision=np.arange(1.0, 5),
        class_weight={0: 2.0, np.int64(1): 1},
        batch_size=40,
        random_state=seed(3),
    )
    loaded = round_trip(model)
    assert not hasattr(loaded, "coef_")
    assert (loaded.solver.n_points, loaded.class_weight) == (64, {0: 2.0, 1: 1})
    assert_equal(loaded.fit(*make_table("binary")).coef_, model.fit(*make_table("binary")).coef_)


def modules_in_pickle(model):
    """Those of the classes and functions that it names, apart from NumPy's."""
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(model))).load()
    return {module for module in modules if not module.startswith("numpy")}


def test_a_pickle_names_no_class_of_ours_but_the_estimator():
    model = BLRRegressor(Gaussian(), solver=VON()).fit(*make_table("regression"))
    assert modules_in_pickle(model) == {"sklearn_blr"}


@pytest.mark.parametrize(
    ("kind", "method", "argument"),
    [
        (BLRRegressor, "fit", "sample_weight"),
        (BLRClassifier, "partial_fit", "classes"),
        (BLRMixtureOptimizer, "fit", "sample_weight"),
        (BLRKalmanRegressor, "predict", "return_std"),
        (BLRHiddenMarkovModel, "predict_proba", "lengths"),
        (BLRGaussianMixture, "fit", "sample_weight"),
        (BLRExpertAggregator, "score", "sample_weight"),
    ],
)
def test_routing_requests_come_back(round_trip, kind, method, argument):
    with config_context(enable_metadata_routing=True):
        model = getattr(kind(), f"set_{method}_request")(**{argument: "alias"})
    for other in (round_trip(model), copy.deepcopy(model), round_trip(clone(round_trip(model)))):
        assert getattr(other.get_metadata_routing(), method).requests[argument] == "alias"
        assert str(other.get_metadata_routing()) == str(model.get_metadata_routing())
        assert modules_in_pickle(other) == {"sklearn_blr"}


class Transformer(BLRRegressor):
    def transform(self, X, offset=None):
        return X


def test_the_requests_of_a_subclass_s_own_method_come_back():
    with config_context(enable_metadata_routing=True):
        model = Transformer().set_transform_request(offset=True)
    assert copy.deepcopy(model).get_metadata_routing().transform.requests == {"offset": True}


def open_stored(name, suffix):
    path = DATA / "options_format_3" / f"{name}.{suffix}"
    return load(path) if suffix == "npz" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize("suffix", ["npz", "pkl"])
@pytest.mark.parametrize(
    "name", ["mixture", "mixture_regression", "balanced", "tempered", "routed", "routed_mixture"]
)
def test_stored_models_with_other_options_open(name, suffix):
    """These files are never regenerated."""
    expected = json.loads((DATA / "options_format_3" / "expected.json").read_text())
    model, X = open_stored(name, suffix), pd.DataFrame(expected["X"])
    assert_allclose(mean_and_std(model, X), expected[name]["predictions"], rtol=1e-9)
    assert_allclose(model.posterior_.std, expected[name]["std"], rtol=1e-9)
    if "weights" in expected[name]:
        assert_allclose(model.weights_, expected[name]["weights"], rtol=1e-9)
    options = {"balanced": {"class_weight": "balanced"}, "tempered": {"temperature": 2}}
    assert options.get(name, {}).items() <= model.get_params().items()


@pytest.mark.parametrize("suffix", ["npz", "pkl"])
@pytest.mark.parametrize("name", ["routed", "routed_mixture"])
def test_stored_routing_requests_open(name, suffix):
    """These pickles hold scikit-learn's own request objects, and a new pickle does not."""
    model = open_stored(name, suffix)
    for each in (model, clone(model), pickle.loads(pickle.dumps(model))):
        routing = each.get_metadata_routing()
        assert routing.fit.requests == {"sample_weight": "w"}
        assert routing.score.requests == {"sample_weight": False}
        if name == "routed_mixture":
            assert each.estimator.get_metadata_routing().fit.requests == {"sample_weight": True}
    assert modules_in_pickle(model) == {"sklearn_blr"}


def test_save_refuses_a_parameter_that_load_would_refuse(tmp_path):
    for model in (BLRRegressor(tol=None), BLRMixtureOptimizer(BLRRegressor(tol=None))):
        with pytest.raises(ValueError, match=r"BLRRegressor\.tol must be 'auto' or a number"):
            save(model, tmp_path / "model")
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_the_state_holds_the_data_s_site_apart_from_the_prior(task):
    X, y = make_table(task)
    X[:, 0], weight = X[:, 0] > 0, np.linspace(1, 2, len(y))
    model = estimator_for(task, tol=1e-9).fit(X, y, weight)
    record = model.__getstate__()["fit"]["record"]
    site, columns = record["data_site"], record["scaling"]["columns"]
    assert record["total_weight"] == pytest.approx(weight.sum())
    assert_allclose(columns["mean"], np.average(X, axis=0, weights=weight))
    assert_allclose(columns["variance"], np.diag(np.cov(X.T, aweights=weight, ddof=0)))
    assert_equal([columns["low"], columns["high"]], [[v, np.nan, np.nan, np.nan] for v in (0, 1)])
    curvature, linear = (record["noise_precision"] * site[key] for key in ("curvature", "linear"))
    covariance = np.linalg.inv(curvature[0] + np.diag(record["prior_precisions"]))
    assert_allclose(covariance, record["root"][0] @ record["root"][0].T, atol=1e-9)
    assert_allclose(
        covariance @ (linear + curvature[0] @ site["anchor"]), record["mean"], atol=1e-8
    )


@pytest.mark.filterwarnings("ignore:.*learns no posterior")
@pytest.mark.parametrize(
    "path", sorted(DATA.glob("format_[123]/*.*[zl]")), ids=lambda path: path.name
)
def test_files_of_formats_1_to_3_open(path):
    """These files are never regenerated. A new format adds a folder."""
    expected = json.loads((path.parent / "expected.json").read_text())
    model = load(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())
    X = pd.DataFrame(expected[path.stem].get("X", expected["X"]))
    assert_allclose(mean_and_std(model, X), expected[path.stem]["predictions"], rtol=1e-9)
    assert_allclose(model.posterior_.std, expected[path.stem]["std"], rtol=1e-9)
    assert model.get_params()["temperature"] == 1


@pytest.mark.parametrize("name", ["stream", "stream_network"])
@pytest.mark.parametrize("suffix", ["npz", "pkl"])
def test_a_stream_of_format_3_goes_on(name, suffix):
    expected = json.loads((DATA / "format_3" / "expected.json").read_text())
    path, X = DATA / "format_3" / f"{name}.{suffix}", pd.DataFrame(expected["X"])
    model = load(path) if suffix == "npz" else pickle.loads(path.read_bytes())
    before = mean_and_std(model, X)
    after = mean_and_std(model.partial_fit(X[:1], [1]), X)
    assert before[0, 0, 1] < after[0, 0, 1] < before[0, 0, 1] + 0.1


@pytest.mark.parametrize("name", ["regression", "regression_diag", "known_noise"])
def test_a_regressor_of_format_1_keeps_its_intervals_and_refits(name):
    expected = json.loads((DATA / "format_1" / "expected.json").read_text())
    model = load(DATA / "format_1" / f"{name}.npz")
    bounds = model.predict(pd.DataFrame(expected["X"]), quantiles=[0.05, 0.95])
    assert_allclose(bounds, expected[name]["quantiles"], atol=1e-3 * np.ptp(bounds[0]))
    X, y = make_table("regression", 50, 2)
    X = pd.DataFrame(X, columns=["a", "b"])
    cold = clone(model).fit(X, y)
    assert_allclose(model.set_params(warm_start=True).fit(X, y).coef_, cold.coef_, rtol=1e-3)


def test_parts_and_scorers_pickle_under_public_paths():
    """A pickled search holds them outside any estimator. The file is never regenerated."""
    content = (DATA / "format_2" / "parts.pickle").read_bytes()
    solver, likelihood, prior, scorer = parts = pickle.loads(content)
    assert (solver.momentum, likelihood.scale, type(prior)) == (0.5, 2.0, priors.Gaussian)
    X, y = make_table("regression")
    model = BLRRegressor(likelihood).fit(X, y)
    assert scorer(model, X, y) == pytest.approx(model.predict_dist(X).logpdf(y).mean())
    assert [type(part).__module__.count(".") for part in parts] == [1] * 4


def test_a_parameter_newer_than_the_state_takes_its_default():
    state = BLRRegressor(temperature=2).__getstate__()
    del state["attributes"]["temperature"]
    model = BLRRegressor.__new__(BLRRegressor)
    model.__setstate__(state)
    assert model.temperature == 1


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="Upgrade"):
        BLRRegressor().__setstate__(BLRRegressor().__getstate__() | {"format": 10**6})


class Subclass(BLRRegressor):
    pass


class OwnLikelihood(Gaussian):
    pass


class OwnLoss(Likelihood):
    def loss(self, y, f):
        return (y - f) ** 2


@pytest.mark.parametrize(
    "model",
    [
        Subclass(),
        BLRRegressor(OwnLikelihood()),
        BLRRegressor(OwnLoss()),
        make_pipeline(BLRRegressor()),
    ],
)
def test_save_points_to_pickle_for_what_would_need_code(tmp_path, model):
    X, y = make_table("regression")
    with pytest.raises(TypeError, match="pickle"):
        save(model.fit(X, y), tmp_path / "model")
    assert not list(tmp_path.iterdir())
    assert_equal(copy.deepcopy(model).predict(X), model.predict(X))


def test_damaged_and_foreign_files_are_refused(tmp_path):
    path = tmp_path / "model.npz"
    model = BLRRegressor().fit(*make_table("regression"))
    save(model, path)
    whole, arrays = path.read_bytes(), dict(np.load(path))

    def archive(write=np.savez, **members):
        write(buffer := io.BytesIO(), **members)
        return buffer.getvalue()

    position = whole.index(np.array(model.loss_curve_).tobytes())
    for content in (
        *(whole[:size] for size in (0, 3, len(whole) // 2, len(whole) - 10)),
        whole[:position] + b"\x55" * 8 + whole[position + 8 :],
        b"a,b\n1,2\n",
        pickle.dumps(model),
        archive(weights=np.ones(3)),
        archive(
            **{name: a if a.dtype == np.uint8 else a.ravel()[:1] for name, a in arrays.items()}
        ),
        archive(
            **{name: a if a.dtype == np.uint8 else a.astype(object) for name, a in arrays.items()}
        ),
        archive(np.savez_compressed, **arrays, filler=np.zeros(10**6)),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.npz.*truncated, damaged or not a model"):
            load(path)


@pytest.mark.parametrize("suffix", ["npz", "pkl"])
@pytest.mark.parametrize(
    "path",
    sorted(DATA.glob("format_[45]/*.npz")),
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_files_of_formats_4_and_5_open(path, suffix):
    """These files are never regenerated."""
    expected = json.loads((path.parent / "expected.json").read_text())
    model = load(path) if suffix == "npz" else pickle.loads(path.with_suffix(".pkl").read_bytes())
    X = np.array(expected["X"])
    if hasattr(model, "posterior_"):
        found = mean_and_std(model, np.resize(X, (len(X), model.n_features_in_)))
    else:
        found = model.predict(X)
    assert_allclose(found, expected[path.stem], rtol=1e-8)
