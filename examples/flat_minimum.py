"""A flat minimum holds more mass than a sharp, deeper one, unless the temperature is low.

After figure 1 of Khan and Rue (2023). Writes flat_minimum.png.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_blr import BLRMixtureOptimizer


def loss(x):
    return x**2 / 20 - 4 * np.exp(-200 * (x + 2) ** 2) - 3 * np.exp(-((x - 2) ** 2) / 2)


def minimize(temperature):
    optimizer = BLRMixtureOptimizer(temperature=temperature, random_state=0)
    return optimizer.minimize(lambda points: loss(points[:, 0]), bounds=[(-6, 6)], vectorized=True)


temperatures = np.linspace(0.1, 1, 10)
results = [minimize(temperature) for temperature in temperatures]
flat_shares = [result.mixture.weights @ (result.xl[:, 0] > 0) for result in results]
warmest = results[-1]

x = np.linspace(-5, 6, 2000)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.7), layout="constrained")
left.plot(x, loss(x), "k", label="loss")
left.fill_between(x, np.exp(warmest.mixture.logpdf(x)), alpha=0.5, label="the mixture's density")
for (place,), value, weight in zip(warmest.xl, warmest.funl, warmest.mixture.weights, strict=True):
    print(f"minimum at {place:.3f}: loss {value:.3f}, weight {weight:.3f}")
    left.text(place, value - 0.4, f"weight {weight:.2f}", ha="center")
left.set(xlabel="x", ylim=(-4.5, 3), title="At temperature 1")
left.legend(loc="upper center")
right.plot(temperatures, flat_shares, "o-")
right.set(xlabel="temperature", ylim=(-0.03, 1), title="The flat minimum's weight")
figure.savefig("flat_minimum.png", dpi=90)
