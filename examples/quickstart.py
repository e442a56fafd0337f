"""From a data frame to probabilities with intervals and a named table of coefficients.

The data are the Wisconsin breast cancer table (Wolberg, Street and Mangasarian), which comes with
scikit-learn.
"""

import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sklearn_blr import BLRClassifier, predict_dist, summary
from sklearn_blr.metrics import log_density_scorer

cancer = load_breast_cancer(as_frame=True)
numbers = [name for name in cancer.data if name.startswith("worst") and name != "worst area"]
size = pd.cut(cancer.data["worst area"], [0, 600, 1000, 5000], labels=["small", "medium", "large"])
X = cancer.data[numbers].assign(size=size)
y = cancer.target_names[cancer.target]
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0, stratify=y)

prepare = ColumnTransformer(
    [("numbers", StandardScaler(), numbers), ("categories", OneHotEncoder(), ["size"])],
    verbose_feature_names_out=False,
)
# The defaults need no search. This one shows that a search works, and that the rate hardly matters.
search = GridSearchCV(
    make_pipeline(prepare, BLRClassifier()),
    {"blrclassifier__learning_rate": ["auto", 0.3, 1.0]},
    scoring=log_density_scorer,
    error_score="raise",
).fit(X_train, y_train)
print(f"Held-out log loss: {-search.score(X_test, y_test):.3f}")
print(f"Held-out accuracy: {(search.predict(X_test) == y_test).mean():.3f}")

dist = predict_dist(search, X_test)
malignant = list(dist.classes).index("malignant")
low, high = dist.interval(0.9)
cases = pd.DataFrame(
    {
        "P(malignant)": dist.mean()[:, malignant],
        "low": low[:, malignant],
        "high": high[:, malignant],
        "diagnosis": y_test,
    },
    index=X_test.index,
)
print("\nThe five cases that the model is least sure of, with 90% intervals:")
print(cases.loc[(cases["high"] - cases["low"]).nlargest(5).index].round(3))

print("\nLog-odds of malignancy, with 95% intervals:")
print(summary(search))
