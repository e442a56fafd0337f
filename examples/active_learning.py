"""Ask for the label that would tell most about the weights, or for one at random.

The data are scikit-learn's breast cancer table. Writes active_learning.png.
With --small it takes two splits instead of five.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from sklearn_blr import BLRClassifier

N_SPLITS, BUDGETS = 2 if "--small" in sys.argv else 5, range(5, 41, 5)
X, y = load_breast_cancer(return_X_y=True)


def most_informative(model, pool):
    return model.predict_dist(pool).mutual_information().argmax()


def at_random(model, pool):
    return 0  # The split has shuffled the pool.


def learn(choose, seed):
    """The held-out log loss and error rate at each budget, from one labelled row of each class."""
    pool, X_test, labels, y_test = train_test_split(X, y, stratify=y, random_state=seed)
    model, asked, scores = BLRClassifier(), np.unique(labels, return_index=True)[1], []
    for n_labels in range(2, BUDGETS[-1] + 1):
        model.partial_fit(pool[asked], labels[asked], classes=[0, 1])
        if n_labels in BUDGETS:
            scores.append(
                (log_loss(y_test, model.predict_proba(X_test)), 1 - model.score(X_test, y_test))
            )
        pool, labels = np.delete(pool, asked, axis=0), np.delete(labels, asked)
        asked = [choose(model, pool)]
    return scores


losses = {}
figure, panels = plt.subplots(1, 2, figsize=(8, 3.5), layout="constrained")
for name, choose in {"mutual information": most_informative, "random": at_random}.items():
    scores = np.array([learn(choose, seed) for seed in range(N_SPLITS)]).T
    mean, error = scores.mean(axis=2), scores.std(axis=2, ddof=1) / N_SPLITS**0.5
    losses[name] = mean[0, -1]
    print(
        f"{name}, {BUDGETS[-1]} labels: log loss {mean[0, -1]:.3f} ± {error[0, -1]:.3f}, "
        f"error rate {mean[1, -1]:.3f} ± {error[1, -1]:.3f}"
    )
    for panel, middle, margin in zip(panels, mean, error, strict=True):
        panel.plot(BUDGETS, middle, label=name)
        panel.fill_between(BUDGETS, middle - margin, middle + margin, alpha=0.2)

panels[0].set(xlabel="labels", ylabel="held-out log loss")
panels[1].set(xlabel="labels", ylabel="held-out error rate")
panels[1].legend()
figure.suptitle(f"Which row to label next: mean and standard error of {N_SPLITS} splits")
figure.savefig("active_learning.png", dpi=90)
