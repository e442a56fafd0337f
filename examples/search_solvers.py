"""Search over the solver and its learning rate, judging each by its held-out log density.

Every candidate runs the same update. The data are the Wisconsin breast cancer table (Wolberg,
Street and Mangasarian), which comes with scikit-learn.
"""

import warnings

import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, train_test_split

from sklearn_blr import BLRClassifier
from sklearn_blr.metrics import log_density_scorer

X, y = load_breast_cancer(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0, stratify=y)

search = GridSearchCV(
    BLRClassifier(hidden_layer_sizes=4, max_iter=15, random_state=0),
    {
        "solver": ["gauss_newton", "sgd", "adam", "vogn", "ivon", "dropout"],
        "learning_rate": ["auto", 0.003, 0.3],
    },
    scoring=log_density_scorer,
    cv=3,
    error_score="raise",
)
# A rate that is too low stops short and says so. Here that is part of the comparison.
with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
    search.fit(X_train, y_train)

results = pd.DataFrame(search.cv_results_["params"]).astype(str)
results["loss"] = -search.cv_results_["mean_test_score"]
print("Cross-validated log loss:")
print(results.pivot(index="solver", columns="learning_rate", values="loss").round(3))
print(f"\nBest: {search.best_params_}, with a held-out {-search.score(X_test, y_test):.3f}")
