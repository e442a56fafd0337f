"""Every likelihood x prior x solver x model x input type works, or is refused before fitting.

By default each cell of the first four axes gets one input type, in rotation. With
``SKLEARN_BLR_FULL_GRID=1`` it gets all of them, which takes under two minutes.
"""

import os
import re
from itertools import product
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from sklearn_blr import BLRClassifier, BLRRegressor, priors, rule
from sklearn_blr.estimators.validation.parameters import PRIORS
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import built_in
from sklearn_blr.solvers.online import OnlineGradient, OnlineNewton
from sklearn_blr.solvers.table import SOLVERS
from tests.tables import MINIBATCH_SOLVERS, Pinball, make_table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

N_ROWS = 24
# A likelihood and its number of classes, which is 0 for a regressor.
TARGETS = [
    *product([*built_in(for_classes=False), "own"], [0]),
    *product([*built_in(for_classes=True), "own"], [2, 3]),
]
PRIOR_NAMES = [*PRIORS, "groups"]
MODELS = {"linear": (), "network": (2,)}
INPUTS = {
    "numpy": np.asarray,
    "frame": lambda X: pd.DataFrame(X, columns=["a", "b"]),
    "sparse": sparse.csr_array,
    "dask": lambda X: da.from_array(X, chunks=(16, -1)),
}
NON_SMOOTH = ("quantile", "hinge", "own")


class SquaredHinge(Likelihood):
    def loss(self, y, f):
        return np.maximum(1 - (2 * y - 1) * f, 0) ** 2


class Cell(NamedTuple):
    likelihood: str
    n_classes: int
    solver: str
    prior: str
    model: str
    input: str

    def estimator(self):
        kind, own = (BLRClassifier, SquaredHinge) if self.n_classes else (BLRRegressor, Pinball)
        return kind(
            own() if self.likelihood == "own" else self.likelihood,
            prior=priors.Gaussian(groups=["g", "h"]) if self.prior == "groups" else self.prior,
            solver=self.solver,
            hidden_layer_sizes=MODELS[self.model],
            max_iter=2,
            random_state=0,
        )

    def table(self):
        """X has zeros, so that a sparse one leaves entries out."""
        task = {2: "binary", 3: "softmax"}.get(self.n_classes, self.likelihood)
        X, y = make_table("regression" if task in ("gaussian", "own") else task, N_ROWS, 2)
        assert self.n_classes in (0, len(set(y)))
        return INPUTS[self.input](np.where(abs(X) < 0.4, 0, X)), y

    def is_supported(self):
        """What the manual promises, so that a new refusal cannot pass for a right one."""
        is_network, is_online = self.model == "network", self.solver in ("ogd", "ons")
        takes_few_rows = is_online or self.solver in MINIBATCH_SOLVERS
        has_regret_bound = ("gaussian", "logistic", "probit", "quantile", "hinge")
        obstacles = (
            self.n_classes > 2 and self.likelihood not in ("logistic", "ordinal"),
            is_network and (is_online or self.solver in ("von", "newton")),
            is_network and self.prior == "horseshoe",
            takes_few_rows and (self.prior != "gaussian" or self.input == "dask"),
            self.solver in ("newton", "ons") and self.likelihood in NON_SMOOTH,
            is_online and self.likelihood not in has_regret_bound,
            not is_network and (self.solver, self.likelihood) == ("bayesbinn", "heteroscedastic"),
        )
        return not any(obstacles)


def pairs(*cells):
    """The input types that these cells fit, each with the values of the other axes."""
    return {
        (cell.input, *setting)
        for cell in cells
        if cell.is_supported()
        for setting in cell._asdict().items()
    }


def grid(everything):
    """Each axis turns the input type by one, unless another type would fit more new pairs."""
    seen = set()
    for numbered in product(*map(enumerate, (TARGETS, SOLVERS, PRIOR_NAMES, MODELS))):
        positions, (target, *rest) = zip(*numbered, strict=True)
        cells = [Cell(*target, *rest, str(name)) for name in np.roll(list(INPUTS), sum(positions))]
        chosen = max(cells, key=lambda cell: len(pairs(cell) - seen))
        seen |= pairs(chosen)
        yield from cells if everything else [chosen]


CELLS = list(grid(everything=os.environ.get("SKLEARN_BLR_FULL_GRID") == "1"))


@pytest.fixture
def steps(monkeypatch):
    """Gains an entry at each step of the rule, and at each update of an online solver."""
    taken = []

    def count(owner, name):
        update = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: taken.append(None) or update(*args))

    count(rule, "blend")
    count(OnlineGradient, "updated")
    count(OnlineNewton, "updated")
    with dask.config.set(scheduler="synchronous"):
        yield taken


def check_works(cell, steps):
    model, (X, y) = cell.estimator(), cell.table()
    steps.clear()
    model.fit(X, y)
    assert steps, "The count of steps misses this fit, so it would prove nothing of a refusal."
    predicted = np.asarray(model.predict(X))
    assert predicted.shape == y.shape
    assert np.isfinite(predicted).all()
    if cell.n_classes:
        assert np.isfinite(np.asarray(model.decision_function(X))).all()
    if model.covariance_type_ is not None:
        assert np.isfinite(model.posterior_.std).all()


def advice_on(cell, steps):
    """Check that the cell is refused, and return the one that the message says to use."""
    model, (X, y) = cell.estimator(), cell.table()
    before = dict(vars(model))
    steps.clear()
    with pytest.raises((ValueError, TypeError)) as refusal:
        model.fit(X, y)
    assert not steps, "It was refused only after a step of the rule."
    assert vars(model) == before
    message = str(refusal.value)
    culprit = re.search(r"\b(likelihood|prior|solver)(=|__)", message)
    way_out = re.search(r"\b[Uu]se (?:(\w+)=)?'(\w+)'", message)
    assert culprit, f"It names no parameter: {message}"
    assert way_out, f"It names no way out: {message}"
    return cell._replace(**{way_out[1] or culprit[1]: way_out[2]})


def check_refused(cell, steps):
    """A user who does as each message says must end at a cell that works."""
    tried = [cell]
    while not (cell := advice_on(cell, steps)).is_supported():
        assert cell not in tried, f"The advice goes round in a circle: {tried}"
        tried.append(cell)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("likelihood", "n_classes"), TARGETS)
def test_a_cell_works_or_is_refused_with_a_way_out(likelihood, n_classes, solver, steps):
    for cell in CELLS:
        if cell[:3] == (likelihood, n_classes, solver):
            try:
                (check_works if cell.is_supported() else check_refused)(cell, steps)
            except BaseException as error:
                error.add_note(repr(cell))
                raise


def test_the_rotation_fits_each_input_type_with_each_value_that_takes_it():
    assert pairs(*grid(everything=False)) == pairs(*grid(everything=True))
