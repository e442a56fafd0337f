"""A mixed model: how a firm's investment follows its market value, with a trend for each firm.

The data are Grunfeld's, on 11 US firms from 1935 to 1954, as statsmodels ships them.
"""

import numpy as np
from statsmodels.datasets import grunfeld

from sklearn_blr import BLRRegressor, compare, contrast, diagnose, summary
from sklearn_blr.terms import Group, Linear

data = grunfeld.load_pandas().data
X = data[["firm"]].assign(log_value=np.log(data["value"]), decade=(data["year"] - 1945) / 10)
y = np.log(data["invest"])

# The weight of interest is in `Linear`, so that it is not shrunk.
levels = BLRRegressor(terms=[Linear(["log_value", "decade"]), Group("firm")]).fit(X, y)
trends = BLRRegressor(terms=[Linear("log_value"), Group("firm", slopes=["decade"])]).fit(X, y)
ranking = compare({"a level for each firm": levels, "a trend for each firm": trends}, X, y)
print(ranking, summary(trends, of="hyperparameters"), sep="\n\n")

low, high = contrast(trends, {"log_value": 1}).interval(0.95)
print(f"\n1% more market value goes with {low:.2f}% to {high:.2f}% more investment.")

rows = X[X["firm"] == "IBM"].iloc[[-1, -1]].assign(firm=["IBM", "a new firm"])
bounds = np.exp(trends.predict(rows, quantiles=[0.05, 0.95]))
for firm, (least, most) in zip(rows["firm"], bounds, strict=True):
    print(f"In 1954, at IBM's value, {firm} invests {least:.0f} to {most:.0f} million dollars.")

print(f"\n{diagnose(trends, X, y)}")
