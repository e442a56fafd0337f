"""An additive model: the chance of an affair, by a marriage's length and rating, and by occupation.

The data are Fair's, from a survey with 6,366 answers, as statsmodels ships them. It was no
experiment, so the effects are associations and not causes.
"""

import matplotlib.pyplot as plt
from statsmodels.datasets import fair

from sklearn_blr import BLRClassifier, effect
from sklearn_blr.plots import TermDisplay
from sklearn_blr.terms import Linear, Smooth

OCCUPATIONS = ["student", "manual", "white-collar", "teaching, care", "managerial", "professional"]

data = fair.load_pandas().data
X = data[["yrs_married", "rate_marriage", "religious", "age", "children", "educ"]].assign(
    occupation=[OCCUPATIONS[int(code) - 1] for code in data["occupation"]]
)

# `occupation` is text, so it becomes a Group. The three other numbers share a learnt prior.
terms = [Smooth("yrs_married"), Smooth("rate_marriage"), Linear("religious")]
model = BLRClassifier(terms=terms).fit(X, data["affairs"] > 0)

change = effect(model, X, "religious", values=(1, 4))
low, high = change.interval(0.95)
print(f"From not religious to strongly so, the probability changes by {low:.2f} to {high:.2f}.")

figure, axes = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
for term, ax in zip(["yrs_married", "rate_marriage", "occupation"], axes, strict=True):
    TermDisplay.from_estimator(model, term, ax=ax)
figure.suptitle("What each term adds to the log odds of an affair")
figure.savefig("marriages.png", dpi=80)
