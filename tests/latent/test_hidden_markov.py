"""Hidden Markov models, against the enumeration of paths and hmmlearn."""

from itertools import product

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hmmlearn import hmm, vhmm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp

from sklearn_blr import BLRHiddenMarkovModel

START = np.array([0.6, 0.3, 0.1])
TRANSITION = np.array([[0.8, 0.2, 0.0], [0.1, 0.7, 0.2], [0.1, 0.1, 0.8]])
MEANS = {
    "gaussian": np.array([[0.0, 0], [3, 1], [0, 4]]),
    "poisson": np.array([[1.0, 8], [6, 2], [12, 12]]),
    "categorical": np.array([[0.8, 0.1, 0.05, 0.05], [0.05, 0.8, 0.1, 0.05], [0, 0.1, 0.5, 0.4]]),
}
COVARIANCES = np.array([np.eye(2), [[1, 0.5], [0.5, 1]], 2 * np.eye(2)])
quiet = pytest.mark.filterwarnings("ignore:The fit did not converge")


def truth(likelihood="gaussian", **parameters):
    X = np.arange(4)[:, None] if likelihood == "categorical" else MEANS[likelihood]
    model = BLRHiddenMarkovModel(3, likelihood=likelihood, tol=1e9, random_state=0).fit(X)
    model.startprob_, model.transmat_, model.means_ = START, TRANSITION, MEANS[likelihood]
    if likelihood == "gaussian":
        model.covariances_ = COVARIANCES
    return model.set_params(tol="auto").set_params(**parameters)


def peer(likelihood, **parameters):
    parameters |= {"n_components": 3, "init_params": "", "tol": -np.inf}
    if likelihood == "gaussian":
        model = hmm.GaussianHMM(covariance_type="full", covars_prior=0, **parameters)
        model.means_, model.covars_ = MEANS[likelihood], COVARIANCES
    elif likelihood == "poisson":
        model = hmm.PoissonHMM(**parameters)
        model.lambdas_ = MEANS[likelihood]
    else:
        model = hmm.CategoricalHMM(**parameters)
        model.emissionprob_ = MEANS[likelihood]
    model.startprob_, model.transmat_ = START, TRANSITION
    return model


@pytest.mark.parametrize("n_steps", [1, 2, 3, 7])
def test_against_every_path(n_steps):
    model = truth()
    X, every = model.sample(n_steps)[0], np.array(list(product(range(3), repeat=n_steps)))
    normals = map(stats.multivariate_normal, MEANS["gaussian"], COVARIANCES)
    emitted = np.array([np.atleast_1d(normal.logpdf(X)) for normal in normals])
    with np.errstate(divide="ignore"):
        logs = np.log(START[every[:, 0]] * TRANSITION[every[:, :-1], every[:, 1:]].prod(axis=1))
    logs += emitted[every, np.arange(n_steps)].sum(axis=1)
    assert model.score(X) == pytest.approx(logsumexp(logs), abs=1e-12)
    marginals = np.einsum("p,ptk->tk", np.exp(logs - logsumexp(logs)), np.eye(3)[every])
    assert_allclose(model.predict_proba(X), marginals, atol=1e-12)
    assert_array_equal(model.predict(X), every[logs.argmax()])


@pytest.mark.parametrize("lengths", [None, [1, 500, 1, 1, 32, 465], [2] * 500])
@pytest.mark.parametrize("likelihood", MEANS)
def test_inference_is_hmmlearn_s(likelihood, lengths):
    ours, theirs = truth(likelihood), peer(likelihood)
    X = ours.sample(1000)[0]
    assert ours.score(X, lengths=lengths) == pytest.approx(theirs.score(X, lengths), rel=1e-12)
    expected = theirs.predict_proba(X, lengths)
    assert_allclose(ours.predict_proba(X, lengths=lengths), expected, atol=1e-10)
    if likelihood != "categorical":  # Its paths tie.
        assert_array_equal(ours.predict(X, lengths=lengths), theirs.predict(X, lengths))
    assert ours.bic(X, lengths=lengths) == pytest.approx(theirs.bic(X, lengths))


@pytest.mark.parametrize("n_steps", [5, 99, 1000, 2049])
def test_a_path_among_ties_is_as_probable_as_hmmlearn_s(n_steps):
    model = truth("categorical")
    X = model.sample(n_steps)[0]
    path = model.predict(X)
    steps = np.append(START[path[0]], TRANSITION[path[:-1], path[1:]])
    ours = np.log(steps * MEANS["categorical"][path, X[:, 0]]).sum()
    assert ours == pytest.approx(peer("categorical").decode(X)[0], rel=1e-12)


def test_a_far_outlier_does_not_hide_the_states_after_it():
    model = truth()
    X = model.sample(200)[0]
    near, far = (np.insert(X, 100, [size, 0], axis=0) for size in (1e3, 1e12))
    assert_array_equal(model.predict(far), peer("gaussian").predict(near))


@quiet
@pytest.mark.parametrize("likelihood", MEANS)
def test_the_iterates_are_hmmlearn_s(likelihood):
    ours = truth(likelihood, warm_start=True, max_iter=4, tol=0, reg_covar=0)
    X, lengths = ours.sample(600)[0], [100] * 6
    theirs = peer(likelihood, n_iter=4).fit(X, lengths)
    ours.fit(X, lengths=lengths)
    name = {"gaussian": "means_", "poisson": "lambdas_", "categorical": "emissionprob_"}[likelihood]
    assert_allclose(ours.means_, getattr(theirs, name), atol=1e-9)
    assert_allclose(ours.transmat_, theirs.transmat_, atol=1e-9)
    assert_allclose(ours.startprob_, theirs.startprob_, atol=1e-9)
    assert ours.lower_bound_ == pytest.approx(theirs.score(X, lengths))


def test_variational_bayes_rests_where_hmmlearn_s_does():
    X = truth("categorical").sample(400)[0]
    ours = truth("categorical", solver="vb", warm_start=True, tol=1e-11, max_iter=5000).fit(X)
    priors = {"startprob_prior": 1 / 3, "transmat_prior": 1 / 3, "emissionprob_prior": 0.5}
    theirs = vhmm.VariationalCategoricalHMM(3, n_features=4, init_params="", n_iter=300, tol=1e-9)
    for name, start in zip(priors, (ours.startprob_, ours.transmat_, ours.means_), strict=True):
        setattr(theirs, f"{name}_", np.full(start.shape, priors[name]))
        setattr(theirs, name.replace("prior", "posterior_"), start * (130 if start.ndim > 1 else 2))
    theirs.fit(X)
    assert_allclose(ours.transmat_, theirs.transmat_, atol=1e-3)
    assert ours.lower_bound_ == pytest.approx(theirs.monitor_.history[-1], abs=1e-4)


@pytest.mark.parametrize("solver", ["em", "vb"])
@pytest.mark.parametrize("likelihood", MEANS)
def test_a_default_fit_finds_the_chain_and_never_worsens(likelihood, solver):
    X = truth(likelihood).sample(3000)[0]
    model = BLRHiddenMarkovModel(3, likelihood=likelihood, solver=solver, n_init=2, random_state=0)
    model.fit(X)
    order = np.linalg.norm(model.means_ - MEANS[likelihood][:, None], axis=2).argmin(axis=1)
    assert_allclose(model.transmat_[np.ix_(order, order)], TRANSITION, atol=0.06)
    assert np.diff(model.loss_curve_).max() < 1e-6


@pytest.mark.parametrize("covariance_type", ["tied", "diag", "spherical"])
def test_other_covariances_score_as_in_hmmlearn(covariance_type):
    X = truth().sample(500)[0]
    ours = BLRHiddenMarkovModel(3, covariance_type=covariance_type, random_state=0).fit(X)
    theirs = hmm.GaussianHMM(3, covariance_type)
    theirs.startprob_, theirs.transmat_, theirs.means_ = (
        ours.startprob_,
        ours.transmat_,
        ours.means_,
    )
    theirs.n_features, theirs.covars_ = 2, ours.covariances_
    assert ours.score(X) == pytest.approx(theirs.score(X)) == ours.lower_bound_


def test_a_million_steps_do_not_underflow():
    model = truth("poisson")
    X, states = model.sample(1_000_000)
    assert model.score(X) == pytest.approx(
        peer("poisson", implementation="scaling").score(X), 1e-10
    )
    counts = np.bincount(3 * states[:-1] + states[1:]).reshape(3, 3)
    assert_allclose(counts / counts.sum(axis=1, keepdims=True), TRANSITION, atol=0.005)


def test_an_outlying_row():
    X = truth().sample(100)[0]
    X[50] = 1e4
    assert truth().score(X) == pytest.approx(peer("gaussian").score(X), rel=1e-5)
    assert_allclose(truth().predict_proba(X).sum(axis=1), 1)


@pytest.mark.parametrize("solver", ["em", "vb"])
@pytest.mark.parametrize("likelihood", MEANS)
def test_duplicates_unvisited_states_and_single_steps(likelihood, solver):
    X = np.repeat([[0], [9]], 20, axis=0)
    model = BLRHiddenMarkovModel(4, likelihood=likelihood, solver=solver, random_state=0)
    for lengths in (None, [1] * 40):
        states = model.fit(X, lengths=lengths).predict(X, lengths=lengths)
        assert_allclose(model.transmat_.sum(axis=1), 1)
        assert np.isfinite(model.means_).all()
        assert lengths or states[0] != states[-1]


def test_symbols_may_be_text():
    codes = truth("categorical").sample(300)[0]
    frame = pd.DataFrame({"base": np.array(list("ACGT"))[codes[:, 0]]})
    model = BLRHiddenMarkovModel(likelihood="categorical", random_state=0)
    assert model.fit(codes).score(codes) == model.fit(frame).score(frame)
    assert set(model.sample(200)[0][:, 0]) == set(model.symbols_) == set("ACGT")
    with pytest.raises(ValueError, match="symbol 'N', which fit did not see"):
        model.predict(pd.DataFrame({"base": list("ACN")}))


@pytest.mark.parametrize(
    ("parameters", "keywords", "message"),
    [
        ({}, {"lengths": [2, 2]}, "lengths add up to 4, but X has 5 rows"),
        ({}, {"lengths": [5, 0]}, "lengths must be a list of positive integers"),
        ({}, {"y": [2, 3]}, "Write lengths="),
        ({"n_components": 6}, {}, "n_components=6 needs at least as many rows"),
        ({"likelihood": "poisson"}, {}, "needs counts"),
        ({"likelihood": "categorical"}, {}, "one column of symbols"),
        ({"likelihood": "gamma"}, {}, "likelihood must be one of"),
        ({"solver": "vb", "covariance_type": "diag"}, {}, "Use 'full', or solver='em'"),
        ({"warm_start": True, "n_components": 2}, {}, "warm_start=False"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(parameters, keywords, message):
    model, X = truth().set_params(**parameters), np.arange(10.0).reshape(5, 2) - 1
    with pytest.raises(ValueError, match=message):
        model.fit(X, **keywords)
    assert model.score(X) == truth().score(X)


def test_attributes_that_were_set_badly():
    model = truth()
    model.transmat_ = np.ones((3, 3))
    with pytest.raises(ValueError, match="transmat_ must hold probabilities"):
        model.predict([[0, 0]])


@pytest.mark.parametrize("seed", range(4))
def test_states_that_alternate_are_found(seed):
    model = BLRHiddenMarkovModel(likelihood="categorical", random_state=seed)
    assert model.fit([["a"], ["b"]] * 50).lower_bound_ == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("dtype", ["string", "category", "Int64", float])
def test_missing_symbols_are_refused(dtype):
    with pytest.raises(ValueError, match="none may be missing"):
        BLRHiddenMarkovModel(likelihood="categorical").fit(
            pd.DataFrame({"symbol": [1, None, 2]}).astype(dtype)
        )


def test_masked_symbols_are_refused():
    with pytest.raises(ValueError, match="none may be missing"):
        BLRHiddenMarkovModel(likelihood="categorical").fit(np.ma.masked_equal([[1], [-9], [2]], -9))


@pytest.mark.parametrize("likelihood", ["gaussian", "categorical"])
def test_dask_is_refused_and_not_loaded(likelihood):
    with pytest.raises(TypeError, match="does not take a Dask collection"):
        BLRHiddenMarkovModel(likelihood=likelihood).fit(da.ones((10, 1)))


@pytest.mark.parametrize("symbols", [["a", "b"], [b"a", b"b"]])
@pytest.mark.parametrize("missing", [[np.nan], [None], [3], np.ma.array(["a"], mask=True)])
def test_a_missing_symbol_in_a_list_is_refused(missing, symbols):
    rows = [[symbol] for symbol in symbols] * 20
    model = BLRHiddenMarkovModel(likelihood="categorical", random_state=0).fit(rows)
    assert model.symbols_.tolist() == symbols
    for method in (model.fit, model.predict):
        with pytest.raises(ValueError, match="none may be missing"):
            method([*rows, missing])
