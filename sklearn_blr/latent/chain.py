"""Forward-backward and Viterbi, without a loop over time.

The steps are cut into short runs that advance side by side. A first sweep finds each run's transfer
matrix, a scan over those gives the message at which each run starts, and a second sweep fills it
in. Arrays have the states first and time last.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sklearn_blr.backend import Array, device_of, like, namespace
from sklearn_blr.backend.scan import scan

_RUN_LENGTH = 32
# With these floors no message can vanish, so scaled probabilities serve where logs would be slow.
_LEAST_LOG_TRANSITION, _LEAST_LOG_EMISSION = math.log(1e-120), math.log(1e-250)


class Chain(NamedTuple):
    """`log_emissions` is ``(states, steps)``. The rest is on the host."""

    log_start: Array
    log_transition: Array
    log_emissions: Array
    is_first: Array  # whether a step begins a sequence


class Posterior(NamedTuple):
    states: Array  # (states, steps)
    starts: Array  # expected counts, like the next
    transitions: Array
    log_evidence: Array


class _Algebra(NamedTuple):
    """Sums of products, or maxima of sums. `over` undoes `times`, and `one` does nothing."""

    total: Callable[..., Array]
    times: Callable[[Array, Array], Array]
    over: Callable[[Array, Array], Array]
    product: Callable[[Array, Array], Array]  # of matrices
    one: float
    zero: float


def _sums(xp: Any) -> _Algebra:
    return _Algebra(xp.sum, xp.multiply, xp.divide, xp.matmul, 1.0, 0.0)


def _maxima(xp: Any) -> _Algebra:
    def product(left: Array, right: Array) -> Array:
        best = left[..., :1] + right[..., :1, :]
        for k in range(1, left.shape[-1]):
            best = xp.maximum(best, left[..., k, None] + right[..., k, None, :])
        return best

    return _Algebra(xp.max, xp.add, xp.subtract, product, 0.0, -math.inf)


def _messages(algebra: _Algebra, onward: Array, emissions: Array, is_first: Array) -> Array:
    """What the earlier steps say of each step's state, where ``onward @`` moves one step on."""
    xp, device, (n_states, n_steps) = namespace(emissions), device_of(emissions), emissions.shape
    length = min(max(_RUN_LENGTH, n_states), math.isqrt(n_steps))
    n_runs = -(-n_steps // length)
    padding = like(np.full((n_states, n_runs * length - n_steps), algebra.one), emissions)
    by_run = xp.reshape(xp.concat([emissions, padding], axis=1), (n_states, n_runs, length))
    steps = [xp.asarray(by_run[..., t], copy=True) for t in range(length)]
    resets = np.resize(is_first, (n_runs, length)).T
    resets_there = device.move(resets)

    def moved(message: Array, t: int) -> Array:
        """The last two axes are states and runs. A new sequence forgets the state."""
        following = algebra.product(onward, message)
        if not resets[t].any():
            return following
        whole = algebra.total(message, axis=-2, keepdims=True)
        return xp.where(resets_there[t, :], whole, following)

    def scaled(values: Array, axis: int | tuple[int, ...]) -> Array:
        return algebra.over(values, algebra.total(values, axis=axis, keepdims=True))

    transfer = like(np.where(np.eye(n_states), algebra.one, algebra.zero)[..., None], emissions)
    for t, emission in enumerate(steps):
        transfer = scaled(algebra.times(moved(transfer, t), emission), (0, 1))
    transfers = xp.permute_dims(transfer, (2, 0, 1))
    so_far = scan(lambda early, late: scaled(algebra.product(early, late), (1, 2)), transfers)
    ends = so_far[:, 0, :].T  # The first step forgets, so every row is the same.
    message = scaled(xp.concat([xp.full_like(ends[:, :1], algebra.one), ends[:, :-1]], axis=1), 0)
    messages = []
    for t, emission in enumerate(steps):
        messages.append(moved(message, t))
        message = scaled(algebra.times(messages[-1], emission), 0)
    return xp.reshape(xp.stack(messages, axis=2), (n_states, -1))[:, :n_steps]


def _started(chain: Chain) -> tuple[Array, Array]:
    """The log emissions with the start's probabilities at first steps, and the log transitions."""
    xp, logs = namespace(chain.log_emissions), chain.log_emissions
    start, transition = (like(np.maximum(part, _LEAST_LOG_TRANSITION), logs) for part in chain[:2])
    is_first = device_of(logs).move(chain.is_first)
    return xp.where(is_first, logs + start[:, None], logs), transition


class Forward(NamedTuple):
    """Each step's state given the steps before it, and given its own too."""

    transition: Array
    emissions: Array  # scaled at each step
    predicted: Array
    filtered: Array
    log_evidence: Array


def forward(chain: Chain) -> Forward:
    xp, (logs, transition) = namespace(chain.log_emissions), _started(chain)
    top, transition = xp.max(logs, axis=0), xp.exp(transition)
    emissions = xp.exp(xp.maximum(logs - top, _LEAST_LOG_EMISSION))
    predicted = _messages(_sums(xp), transition.T, emissions, chain.is_first)
    filtered = predicted * emissions
    evidence = xp.sum(filtered, axis=0)
    filtered /= evidence
    return Forward(transition, emissions, predicted, filtered, xp.sum(xp.log(evidence) + top))


def forward_backward(chain: Chain) -> Posterior:
    transition, emissions, predicted, filtered, log_evidence = forward(chain)
    xp, is_last = namespace(emissions), np.roll(chain.is_first, -1)[::-1]
    later = _messages(_sums(xp), transition, xp.flip(emissions, axis=1), is_last)
    states = filtered * xp.flip(later, axis=1)
    states /= xp.sum(states, axis=0)
    is_first = like(chain.is_first, states)
    arrivals = states / predicted * (1 - is_first)
    transitions = transition * (filtered[:, :-1] @ arrivals[:, 1:].T if is_last.size > 1 else 0.0)
    return Posterior(states, states @ is_first, transitions, log_evidence)


def viterbi(chain: Chain) -> Array:
    """The most probable path."""
    xp, (logs, transition) = namespace(chain.log_emissions), _started(chain)
    device, logs = device_of(logs), logs - xp.max(logs, axis=0)
    best = _messages(_maxima(xp), transition.T, logs, chain.is_first) + logs
    # For each state that the next step might have, this step's best.
    choices = [xp.argmax(best + transition[:, k, None], axis=0) for k in range(logs.shape[0])]
    is_last = device.move(np.roll(chain.is_first, -1)[:, None])
    choices = xp.where(is_last, xp.argmax(best, axis=0)[:, None], xp.stack(choices, axis=1))
    return xp.flip(followed(xp.flip(choices, axis=0)))


def followed(choices: Array) -> Array:
    """The states, if step t has ``choices[t, previous state]``, and the first has no choice."""
    xp = namespace(choices)
    return scan(lambda early, late: xp.take_along_axis(late, early, axis=1), choices)[:, 0]
