"""What must hold for any table: invariances of a fit, and laws of its predictions.

``SKLEARN_BLR_EXAMPLES=20`` tries that many times as many examples, on that many times the tables.
"""

import copy
import os
import pickle
import warnings
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr import (
    BLRExpertAggregator,
    BLRGaussianMixture,
    BLRHiddenMarkovModel,
    BLRKalmanRegressor,
    BLRMixtureOptimizer,
    load,
    priors,
    save,
)
from tests.tables import LIKELIHOODS, LOG_LINKS, TASKS, estimator_for, make_table

EFFORT = int(os.environ.get("SKLEARN_BLR_EXAMPLES", 1))
N_FEATURES = 3
# A fit stops when no whitened coordinate would move by `tol` sds, and its outer loop at ten times
# that. A prediction adds up about six coordinates in quadrature, and there are two fits.
SLACK = 10 * 2.5 * 2
# For two runs that take the same steps, or that have a closed form: only rounding parts them.
ROUNDING = 1e-6
CLASS_TASKS = ("binary", "softmax", "probit", "hinge")
COUNTS = ("poisson", "negative_binomial")


class Case(NamedTuple):
    estimator: Any
    task: str
    gap: float  # that two fits of the same evidence may show, in posterior standard deviations


def linear(task, prior):
    """At the default `tol`, which docs/method.md lists."""
    tol = 1e-3 if prior != "gaussian" else 1e-9 if task == "regression" else 1e-4
    prior = priors.Gaussian(groups=["a", "a", None]) if prior == "groups" else prior
    return Case(estimator_for(task, prior=prior), task, max(SLACK * tol, ROUNDING))


def network(task, solver="gauss_newton", **parameters):
    """Its `tol` is too loose to show anything, so the first steps from one start are compared."""
    settings = {"hidden_layer_sizes": 2, "max_iter": 4, "random_state": 0} | parameters
    return Case(estimator_for(task, solver=solver, **settings), task, ROUNDING)


def mixture(task):
    model = BLRMixtureOptimizer(estimator_for(task), n_components=2, max_iter=4, random_state=0)
    return Case(model, task, SLACK * 1e-4)  # It takes the same steps from a linear model's fit.


def clusters(**parameters):
    """`tol` bounds the last gain in nats a row, which is the square of a distance in sds."""
    return Case(BLRGaussianMixture(2, tol=1e-10, random_state=0, **parameters), "clusters", 1e-3)


def chain(likelihood, **parameters):
    model = BLRHiddenMarkovModel(likelihood=likelihood, max_iter=5, random_state=0, **parameters)
    return Case(model, f"{likelihood} states", ROUNDING)


def drift(task, **parameters):
    """Two fits, each within its `tol` of 0.01 in about six coordinates, and no outer loop."""
    likelihood = "gaussian" if task == "regression" else task
    return Case(BLRKalmanRegressor(likelihood, **parameters), task, SLACK / 10 * 0.01)


LINEAR = {task: linear(task, "gaussian") for task in (*TASKS, *LIKELIHOODS)}
SHRUNK = {
    f"{task}-{prior}": linear(task, prior)
    for task in (*TASKS, *LIKELIHOODS)
    for prior in ("groups", "ard", "horseshoe")
}
NETWORKS = {
    **{f"network-{task}": network(task) for task in (*TASKS, *LIKELIHOODS)},
    "network-ard": network("regression", prior="ard"),
}
SAMPLED = {
    f"network-{solver}": network(task, solver)
    for task, solver in [("softmax", "ivon"), ("regression", "dropout"), ("poisson", "vogn")]
}
MIXTURES = {f"mixture-{task}": mixture(task) for task in ("binary", "student_t", "poisson")}
DRIFTS = {
    "drift-gaussian": drift("regression"),
    "drift-poisson": drift("poisson", process_noise=[0, 0, 0, 1e-3]),
}
CLUSTERS = {
    **{f"clusters-{kind}": clusters(covariance_type=kind) for kind in ("full", "tied", "diag")},
    "clusters-vb": clusters(solver="vb"),
}
CHAINS = {
    "chain-gaussian": chain("gaussian"),
    "chain-poisson": chain("poisson", solver="vb"),
    "chain-categorical": chain("categorical"),
}
EXPERTS = {
    f"experts-{loss}": Case(BLRExpertAggregator(loss), "forecasts", ROUNDING)
    for loss in ("squared_error", "absolute_error", "log_loss")
}
CASES = LINEAR | SHRUNK | NETWORKS | SAMPLED | MIXTURES | DRIFTS | CLUSTERS | CHAINS | EXPERTS


class Table(NamedTuple):
    n_rows: int
    seed: int

    def rng(self):
        return np.random.default_rng([self.n_rows, self.seed])

    def rows(self, name):
        task, rng = CASES[name].task, self.rng()
        if task in (*TASKS, *LIKELIHOODS):
            X, y = make_table(task, self.n_rows, N_FEATURES, self.seed)
            return np.where(abs(X) < 0.4, 0, X), y  # Zeros, for a sparse X to leave out.
        noise = rng.standard_normal((self.n_rows, N_FEATURES))
        state = np.arange(self.n_rows)[:, None] // 7 % 2
        y = rng.random(self.n_rows)
        X = {
            "forecasts": np.clip(y[:, None] + noise * [0.1, 0.15, 0.3], 0.01, 0.99),
            "poisson states": rng.poisson(1 + 6 * state, noise.shape),
            "categorical states": state + (noise[:, :1] > 0),
        }.get(task, noise + 9 * state)
        return X, y


# Hypothesis's draws vary with its version and with the constants in the package's source. Among few
# tables, an unrelated change is unlikely to turn up a rare failure.
seeds = st.integers(0, 3 * EFFORT - 1)
tables = st.builds(Table, st.sampled_from([40, 57, 90]), seeds)
powers_of_ten = st.sampled_from([1e3, 1e-3, 7.0, 1e8, 1e-8])
levels = st.lists(
    st.sampled_from([0.5, 1e-9, 1e-4, 1 - 1e-4, 1 - 1e-9]) | st.floats(0.001, 0.999),
    min_size=2,
    max_size=5,
).map(sorted)
# How far from the training rows to predict, as a factor on X.
reaches = st.sampled_from([1.0, 0.0, 4.0, 30.0])


def examples(count):
    """Shrinking would cost a fit a try, and a seed has no simpler form."""
    return settings(
        max_examples=count * EFFORT,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )


def among(*kinds, without=()):
    """A parameter for each kind of model, which is a strategy for the names of its cases."""
    names = ([name for name in kind if CASES[name].task not in without] for kind in kinds)
    return pytest.mark.parametrize(
        "names", [pytest.param(st.sampled_from(some), id=some[0]) for some in names]
    )


def fit(name, X, y, **keywords):
    """Only a model that was given a `max_iter` may stop short."""
    model = clone(CASES[name].estimator)
    with warnings.catch_warnings():
        if model.get_params().get("max_iter", "auto") != "auto":
            warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit(X, y, **keywords)


@cache
def fitted(name, table):
    """Shared between tests, which must not change it."""
    return fit(name, *table.rows(name))


def means_and_stds(model, X):
    """What the model expects at each row, and the posterior standard deviation of that."""
    if isinstance(model, BLRExpertAggregator):
        return model.predict(X), np.full(X.shape[0], model.predict(X).std())
    if isinstance(model, BLRGaussianMixture):  # As there is no posterior, the unit is a nat.
        density = model.score_samples(X)
        return density - density.mean(), np.ones(X.shape[0])
    if isinstance(model, BLRHiddenMarkovModel):
        return model.predict_proba(X)[:, 0], np.ones(X.shape[0])
    if not is_classifier(model):
        return model.predict(X, return_std=True, epistemic=True)
    if hasattr(model, "predict_proba"):
        return model.predict_proba(X, return_std=True)
    margin = model.decision_function(X)
    if model.hidden_layer_sizes:
        return margin, np.ones(X.shape[0])
    # A margin has no sd of its own, so take that at the columns' mean, which is among the least.
    center = np.append(np.asarray(X.mean(axis=0)), 1)
    return margin, np.full(X.shape[0], np.sqrt(center @ model.posterior_.covariance() @ center))


def assert_agree(ours, theirs, gap):
    """Means within `gap` standard deviations, and those within that share of each other."""
    (mean, std), (other_mean, other_std) = ours, theirs
    assert np.max(abs(mean - other_mean) / other_std) <= gap
    assert np.max(abs(std / other_std - 1)) <= gap


@among(LINEAR, SHRUNK, NETWORKS, MIXTURES, CLUSTERS)
@examples(5)
@given(st.data(), tables)
def test_the_order_of_rows_does_not_matter(names, data, table):
    name = data.draw(names)
    (X, y), order = table.rows(name), table.rng().permutation(table.n_rows)
    shuffled = fit(name, X[order], y[order])
    assert_agree(
        means_and_stds(shuffled, X), means_and_stds(fitted(name, table), X), CASES[name].gap
    )


@examples(5)
@given(st.sampled_from(list(CHAINS)), tables, st.integers(1, 39))
def test_the_order_of_sequences_does_not_matter(name, table, cut):
    model, (X, _), rest = fitted(name, table), table.rows(name), table.n_rows - cut
    refits = [copy.deepcopy(model).set_params(warm_start=True, max_iter=3, tol=0) for _ in range(2)]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        refits[0].fit(X, lengths=[cut, rest])
        refits[1].fit(np.roll(X, rest, axis=0), lengths=[rest, cut])
    assert_allclose(refits[0].transmat_, refits[1].transmat_, atol=ROUNDING)
    assert_agree(means_and_stds(refits[0], X), means_and_stds(refits[1], X), ROUNDING)


@examples(5)
@given(st.sampled_from(list(EXPERTS)), tables)
def test_the_order_of_experts_does_not_matter(name, table):
    X, y = table.rows(name)
    assert_allclose(fit(name, X[:, ::-1], y).weights_[::-1], fitted(name, table).weights_, 1e-6)


@among(LINEAR, SHRUNK, NETWORKS, SAMPLED, MIXTURES, CLUSTERS, ["chain-gaussian"])
@examples(4)
@given(st.data(), tables, st.tuples(*[powers_of_ten] * N_FEATURES), st.sampled_from([50, 0, -1e4]))
def test_the_units_of_x_do_not_matter(names, data, table, scales, origin):
    name = data.draw(names)
    X, y = table.rows(name)
    converted = (X + origin) * scales
    ours, theirs = (
        means_and_stds(fit(name, converted, y), converted),
        means_and_stds(fitted(name, table), X),
    )
    assert_agree(ours, theirs, CASES[name].gap)


@among(
    LINEAR,
    SHRUNK,
    NETWORKS,
    SAMPLED,
    MIXTURES,
    ["drift-gaussian"],
    without=(*CLASS_TASKS, *COUNTS),
)
@examples(3)
@given(st.data(), tables, powers_of_ten, st.sampled_from([50, 0, -1e4]))
def test_the_units_of_y_do_not_matter(names, data, table, scale, origin):
    name = data.draw(names)
    (X, y), origin = table.rows(name), 0 if CASES[name].task in LOG_LINKS else origin
    mean, std = means_and_stds(fit(name, X, (y + origin) * scale), X)
    ours = mean / scale - origin, std / scale
    assert_agree(ours, means_and_stds(fitted(name, table), X), CASES[name].gap)


@examples(3)
@given(tables, st.tuples(*[powers_of_ten] * N_FEATURES))
def test_the_scales_of_drifting_columns_do_not_matter(table, scales):
    """Their origin does: it decides how much of a slope's drift the level shares."""
    name = "drift-gaussian"
    X, y = table.rows(name)
    ours = means_and_stds(fit(name, X * scales, y), X * scales)
    assert_agree(ours, means_and_stds(fitted(name, table), X), CASES[name].gap)


@examples(6)
@given(st.sampled_from(["experts-squared_error", "experts-absolute_error"]), tables, powers_of_ten)
def test_the_units_of_forecasts_do_not_matter(name, table, scale):
    X, y = table.rows(name)
    converted = fit(name, (X + 5) * scale, (y + 5) * scale)
    assert_allclose(converted.weights_, fitted(name, table).weights_, atol=ROUNDING)


@among(LINEAR, SHRUNK, NETWORKS, MIXTURES, CLUSTERS)
@examples(4)
@given(st.data(), tables, st.sampled_from([0, 1]))
def test_a_weight_is_that_many_copies_of_its_row(names, data, table, fewest):
    name = data.draw(names)
    (X, y), counts = table.rows(name), table.rng().integers(fewest, 4, table.n_rows)
    weighted = fit(name, X, y, sample_weight=counts)
    repeated = fit(name, X.repeat(counts, axis=0), y.repeat(counts))
    assert_agree(means_and_stds(weighted, X), means_and_stds(repeated, X), CASES[name].gap)


@pytest.mark.parametrize(("table", "fewest"), [(Table(40, 834), 0), (Table(57, 312), 1)])
def test_copies_do_not_change_the_lines_that_a_mixture_finds(table, fewest):
    name = "mixture-student_t"
    (X, y), counts = table.rows(name), table.rng().integers(fewest, 4, table.n_rows)
    weighted = fit(name, X, y, sample_weight=counts)
    repeated = fit(name, X.repeat(counts, axis=0), y.repeat(counts))
    assert_agree(means_and_stds(weighted, X), means_and_stds(repeated, X), CASES[name].gap)


@among(LINEAR, SHRUNK, NETWORKS, SAMPLED, MIXTURES)
@examples(4)
@given(st.data(), tables, st.sampled_from([sparse.csr_array, sparse.csc_matrix, sparse.coo_array]))
def test_sparse_is_dense(names, data, table, container):
    name = data.draw(names)
    (X, y), dense = table.rows(name), fitted(name, table)
    assert_agree(means_and_stds(dense, container(X)), means_and_stds(dense, X), ROUNDING)
    assert_agree(
        means_and_stds(fit(name, container(X), y), X), means_and_stds(dense, X), CASES[name].gap
    )


def cuts_up_to(last):
    return st.lists(st.integers(1, last), min_size=1, max_size=3, unique=True).map(sorted)


cuts = cuts_up_to(39)


def in_batches(model, X, y, cuts, stop=None):
    keywords = {"classes": np.unique(y)} if is_classifier(model) else {}
    for rows, targets in list(zip(np.split(X, cuts), np.split(y, cuts), strict=True))[:stop]:
        model.partial_fit(rows, targets, **keywords)
    return model


@among(LINEAR, SHRUNK)
@examples(4)
@given(st.data(), tables, cuts_up_to(26))
def test_a_stream_is_a_fit_once_its_rows_have_grown_by_half(names, data, table, cuts):
    """That is when it fits the rows that it keeps again. In between it only filters."""
    name = data.draw(names)
    X, y = table.rows(name)
    # A named solver, because only `fit` can correct a skewed posterior.
    stream = clone(CASES[name].estimator).set_params(solver="von")
    whole = clone(stream).fit(X, y)
    # The first few rows need not converge, nor outnumber the features.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        in_batches(stream, X, y, cuts, stop=-1)
    stream.partial_fit(X[cuts[-1] :], y[cuts[-1] :])
    assert_agree(means_and_stds(stream, X), means_and_stds(whole, X), CASES[name].gap)


@among(["regression"], ["regression-groups", "regression-ard", "regression-horseshoe"], EXPERTS)
@examples(3)
@given(st.data(), seeds, cuts_up_to(699))
def test_an_exact_stream_is_a_fit_however_it_is_cut(names, data, seed, cuts):
    """It has more rows than a stream keeps."""
    name, table = data.draw(names), Table(700, seed)
    X, y = table.rows(name)
    stream = in_batches(clone(CASES[name].estimator), X, y, cuts)
    assert_agree(means_and_stds(stream, X), means_and_stds(fitted(name, table), X), CASES[name].gap)


@examples(6)
@given(st.sampled_from(["ogd", "ons"]), st.sampled_from(TASKS), tables, cuts)
def test_an_online_solver_ignores_how_rows_are_cut(solver, task, table, cuts):
    """Scales and an intercept's centre would be those of the rows seen so far."""
    X, y = table.rows(task)
    model = estimator_for(task, solver=solver, standardize=False, fit_intercept=False)
    whole, stream = clone(model).fit(X, y), in_batches(model, X, y, cuts)
    assert_allclose(stream.coef_, whole.coef_, atol=ROUNDING)


@examples(4)
@given(tables, cuts)
def test_a_filter_ignores_how_steps_are_cut(table, cuts):
    (X, y), start = Table(40, table.seed + 1).rows("regression"), fitted("drift-gaussian", table)
    noises = {"process_noise": start.process_noise_, "likelihood": start.likelihood_}
    start = copy.deepcopy(start).set_params(**noises)  # Learning them would depend on the cuts.
    whole, stream = copy.deepcopy(start).partial_fit(X, y), copy.deepcopy(start)
    assert_agree(
        means_and_stds(in_batches(stream, X, y, cuts), X), means_and_stds(whole, X), ROUNDING
    )


# The laws of predictions need no new fit, so their tables are few.
few_tables = st.sampled_from([Table(40, 0), Table(57, 1)])
ALL_KINDS = (LINEAR, SHRUNK, NETWORKS, SAMPLED, MIXTURES, DRIFTS, CLUSTERS, CHAINS, EXPERTS)


@among(*(kind for kind in ALL_KINDS if kind is not CHAINS))
@examples(5)
@given(st.data(), few_tables, cuts)
def test_a_prediction_ignores_the_other_rows(names, data, table, cuts):
    name = data.draw(names)
    model, (X, _) = fitted(name, table), table.rows(name)
    methods = ("predict", "predict_proba", "decision_function", "score_samples")
    calls = [getattr(model, method) for method in methods if hasattr(model, method)]
    if hasattr(model, "predict_dist") and CASES[name].task not in ("quantile", "hinge"):
        calls += [lambda X: model.predict_dist(X).std(), lambda X: model.predict_dist(X).ppf(0.9)]
    for call in calls:
        pieces = [call(rows) for rows in np.split(X, cuts)]
        assert_allclose(np.concatenate(pieces), call(X), rtol=ROUNDING, atol=1e-12)


@examples(6)
@given(st.sampled_from(list(CHAINS)), few_tables, cuts)
def test_a_sequence_ignores_the_others(name, table, cuts):
    model, (X, _) = fitted(name, table), table.rows(name)
    pieces = np.split(X, cuts)
    lengths = [len(rows) for rows in pieces]
    apart = np.concatenate([model.predict_proba(rows) for rows in pieces])
    assert_allclose(model.predict_proba(X, lengths=lengths), apart, atol=1e-12)
    assert model.score(X, lengths=lengths) == pytest.approx(sum(map(model.score, pieces)))


@among(*ALL_KINDS)
@examples(4)
@given(st.data(), few_tables)
def test_a_saved_model_predicts_and_goes_on_the_same(names, tmp_path_factory, data, table):
    name, path = data.draw(names), tmp_path_factory.getbasetemp() / "properties.npz"
    model, (X, y) = fitted(name, table), table.rows(name)
    save(model, path)
    loaded, unpickled = load(path), pickle.loads(pickle.dumps(model))
    for restored in (loaded, unpickled):
        assert_array_equal(means_and_stds(restored, X), means_and_stds(model, X))
    if hasattr(model, "partial_fit") and name not in NETWORKS | SAMPLED:
        original = fit(name, X, y).partial_fit(X[:5], y[:5])
        assert_agree(
            means_and_stds(loaded.partial_fit(X[:5], y[:5]), X),
            means_and_stds(original, X),
            ROUNDING,
        )


def classifiers(*kinds):
    return [n for kind in kinds for n in kind if CASES[n].task in ("binary", "softmax", "probit")]


@among(classifiers(LINEAR, SHRUNK), classifiers(NETWORKS, SAMPLED, MIXTURES))
@examples(10)
@given(st.data(), few_tables, reaches, levels)
def test_class_probabilities_sum_to_one_and_their_quantiles_rise(names, data, table, reach, levels):
    name = data.draw(names)
    model, X = fitted(name, table), reach * table.rows(name)[0][:8]
    proba, quantiles = model.predict_proba(X), model.predict_proba(X, quantiles=levels)
    assert proba.min() >= 0
    assert_allclose(proba.sum(axis=1), 1, atol=1e-12)
    assert_allclose(np.exp(model.predict_log_proba(X)), proba, atol=1e-12)
    assert_array_equal(proba[np.arange(len(X)), model.predict(X)], proba.max(axis=1))
    assert 0 <= quantiles.min() <= quantiles.max() <= 1
    assert np.diff(quantiles).min() >= -1e-12


@among(CLUSTERS, CHAINS)
@examples(8)
@given(st.data(), few_tables, st.sampled_from([1, 0, 4, 1000]))
def test_the_probabilities_of_hidden_states_sum_to_one(names, data, table, reach):
    name = data.draw(names)
    model, (X, _) = fitted(name, table), table.rows(name)
    proba = model.predict_proba(X if name == "chain-categorical" else reach * X)
    learnt = [model.startprob_, model.transmat_] if name in CHAINS else [model.weights_]
    for shares in (proba, *learnt):
        assert shares.min() >= 0
        assert_allclose(shares.sum(axis=-1), 1, atol=1e-12)


@among(MIXTURES, EXPERTS)
@examples(4)
@given(st.data(), few_tables)
def test_the_weights_of_components_and_experts_sum_to_one(names, data, table):
    weights = fitted(data.draw(names), table).weights_
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1, abs=1e-12)


@among(LINEAR, NETWORKS, SAMPLED, MIXTURES, DRIFTS, without=CLASS_TASKS)
@examples(8)
@given(st.data(), few_tables, reaches, levels, st.booleans())
def test_quantiles_rise(names, data, table, reach, levels, epistemic):
    name = data.draw(names)
    model, X = fitted(name, table), reach * table.rows(name)[0][:6]
    epistemic |= CASES[name].task == "quantile"  # That loss says nothing of a new y.
    quantiles = model.predict(X, quantiles=levels, epistemic=epistemic)
    assert np.isfinite(quantiles).all()
    assert (np.diff(quantiles) >= -1e-9 * abs(quantiles[:, 1:])).all()


@among(LINEAR, NETWORKS, SAMPLED, MIXTURES, DRIFTS, without=(*CLASS_TASKS, "quantile"))
@examples(10)
@given(st.data(), few_tables, reaches, levels)
def test_cdf_inverts_ppf(names, data, table, reach, levels):
    name = data.draw(names)
    dist = fitted(name, table).predict_dist(reach * table.rows(name)[0][:6])
    for level, quantile in zip(levels, dist.ppf(levels).T, strict=True):
        slack = max(ROUNDING * min(level, 1 - level), 1e-11)
        # A count's quantile is the least whole number whose cdf reaches the level.
        is_count = CASES[name].task in COUNTS
        assert (dist.cdf(quantile) >= level - slack).all()
        assert (dist.cdf(quantile - is_count) <= level + slack).all()
        assert not is_count or (quantile == quantile.round()).all()
