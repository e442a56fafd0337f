"""Thompson sampling picks which offer to show, while the visitors' tastes drift.

Regret is the expected number of clicks lost by not showing the best offer. Writes bandit.png.
With --small it plays two games instead of five, and updates the models a third as often.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import expit
from sklearn.base import clone
from sklearn.linear_model import SGDClassifier

from sklearn_blr import BLRClassifier

N_OFFERS, N_TRAITS, N_ROUNDS, N_VISITORS, N_WORLDS = 4, 3, 120, 25, 5
if "--small" in sys.argv:
    N_ROUNDS, N_VISITORS, N_WORLDS = 40, 75, 2


def thompson(model, options, rng):
    """Act as if one draw from the posterior were the truth."""
    clicks = model.sample_proba(np.vstack(options), random_state=rng)[:, 1, 0]
    return clicks.reshape(N_VISITORS, N_OFFERS).argmax(axis=1)


def epsilon_greedy(model, options, rng):
    if not hasattr(model, "coef_"):  # Unlike a posterior, it has nothing to go on at first.
        return rng.integers(N_OFFERS, size=N_VISITORS)
    best = model.decision_function(np.vstack(options)).reshape(N_VISITORS, N_OFFERS).argmax(axis=1)
    return np.where(rng.random(N_VISITORS) < 0.1, rng.integers(N_OFFERS, size=N_VISITORS), best)


def play(model, choose, seed):
    """The regret so far, after each round. Over the game, the true weights make half a turn."""
    world, rng = np.random.default_rng(seed).spawn(2)
    first, second = world.standard_normal((2, N_OFFERS * (N_TRAITS + 1)))
    visitors, regret = np.arange(N_VISITORS), []
    for angle in np.linspace(0, np.pi, N_ROUNDS):
        traits = np.c_[world.standard_normal((N_VISITORS, N_TRAITS)), np.ones(N_VISITORS)]
        options = np.kron(np.eye(N_OFFERS), traits[:, None])  # Each offer has its own columns.
        chance = expit(options @ (np.cos(angle) * first + np.sin(angle) * second))
        shown = choose(model, options, rng)
        clicked = world.random(N_VISITORS) < chance[visitors, shown]
        model.partial_fit(options[visitors, shown], clicked, classes=[False, True])
        regret.append(np.sum(chance.max(axis=1) - chance[visitors, shown]))
    return np.cumsum(regret)


# A constant step lets SGD follow the drift too.
sgd = SGDClassifier("log_loss", learning_rate="constant", eta0=0.1, random_state=0)
players = {
    "Thompson, half_life=300": (BLRClassifier(half_life=300), thompson),
    "Thompson, no forgetting": (BLRClassifier(), thompson),
    "epsilon-greedy on SGD": (sgd, epsilon_greedy),
}

regrets, seen = {}, N_VISITORS * np.arange(1, N_ROUNDS + 1)
figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
for name, (model, choose) in players.items():
    curves = np.array([play(clone(model), choose, seed) for seed in range(N_WORLDS)])
    mean, error = curves.mean(axis=0), curves.std(axis=0, ddof=1) / N_WORLDS**0.5
    regrets[name] = mean[-1]
    print(f"{name}: {mean[-1]:.0f} ± {error[-1]:.0f} clicks lost on {seen[-1]:,} visitors")
    axes.plot(seen, mean, label=name)
    axes.fill_between(seen, mean - error, mean + error, alpha=0.2)

axes.set(xlabel="visitors", ylabel="clicks lost so far")
axes.set_title(f"Regret under drift: mean and standard error of {N_WORLDS} games")
axes.legend()
figure.savefig("bandit.png", dpi=90)
