"""The forward-backward and Viterbi algorithms, without a Python loop over all time steps.

The T steps are cut into short segments, which are processed side by side. A first sweep computes
each segment's transfer matrix. A prefix scan over those matrices gives the message at the start of
each segment. A second sweep then computes the messages inside the segments. Arrays have the K
states on their first axis, and time on their last.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sklearn_blr.backend import Array, device_of, like, namespace
from sklearn_blr.backend.scan import scan

# The number of steps in a segment. Longer segments need more Python iterations in each sweep, and
# shorter ones leave more K x K transfer matrices to store and to scan.
_SEGMENT_LENGTH = 32
# The floor of a transition or start probability. It keeps every state reachable, so no message can
# vanish, and scaled probabilities can be used in place of the slower log-sum-exp.
_LEAST_LOG_TRANSITION = math.log(1e-120)
# The floor of an emission density, relative to the largest of its step. It keeps the density
# from underflowing to zero. It is below the square of the transitions' floor, so that entering and
# leaving a state by floored transitions is more probable than a floored emission.
_LEAST_LOG_EMISSION = math.log(1e-250)


class Chain(NamedTuple):
    """The log probabilities of a chain of states. Only `log_emissions` may be on a device."""

    log_start: Array  # (K,)
    log_transition: Array  # (K, K), from the row's state to the column's
    log_emissions: Array  # (K, T)
    is_first: Array  # (T,). It is True for the first step of each sequence.


class StatePosterior(NamedTuple):
    """The distribution of the states, given all the rows."""

    probabilities: Array  # (K, T)
    start_counts: Array  # (K,), the expected number of sequences that start in each state
    transition_counts: Array  # (K, K), the expected number of each transition
    log_evidence: Array


class Filtered(NamedTuple):
    """The result of the forward algorithm."""

    transition: Array  # (K, K)
    emissions: Array  # (K, T), divided by the largest of each step
    predicted: Array  # (K, T), each state's probability given the earlier rows
    filtered: Array  # (K, T), each state's probability given the earlier rows and its own
    log_evidence: Array


class _Semiring(NamedTuple):
    """The arithmetic of messages: sum-product for probabilities, or max-sum for Viterbi's logs."""

    sum: Callable[..., Array]
    multiply: Callable[[Array, Array], Array]
    divide: Callable[[Array, Array], Array]
    matmul: Callable[[Array, Array], Array]
    one: float
    zero: float


def _sum_product(xp: Any) -> _Semiring:
    return _Semiring(xp.sum, xp.multiply, xp.divide, xp.matmul, 1.0, 0.0)


def _max_sum(xp: Any) -> _Semiring:
    def matmul(left: Array, right: Array) -> Array:
        best = left[..., :1] + right[..., :1, :]
        for k in range(1, left.shape[-1]):
            best = xp.maximum(best, left[..., k, None] + right[..., k, None, :])
        return best

    return _Semiring(xp.max, xp.add, xp.subtract, matmul, 0.0, -math.inf)


def _messages(ring: _Semiring, propagator: Array, emissions: Array, is_first: Array) -> Array:
    """Return the message into each step from the steps before it, with shape (K, T).

    ``propagator @ message`` moves a message one step on. Each step's message has its own scale.
    """
    xp = namespace(emissions)
    n_states, n_steps = emissions.shape
    # With at least K steps in a segment, the transfer matrices are no larger than the emissions.
    length = min(max(_SEGMENT_LENGTH, n_states), math.isqrt(n_steps))
    n_segments = -(-n_steps // length)
    padding = like(np.full((n_states, n_segments * length - n_steps), ring.one), emissions)
    by_segment = xp.reshape(xp.concat([emissions, padding], axis=1), (n_states, n_segments, length))
    # Item t holds step t of every segment. The copies make each item contiguous.
    steps = [xp.asarray(by_segment[..., t], copy=True) for t in range(length)]
    resets = np.resize(is_first, (n_segments, length)).T
    has_reset = [row.any() for row in resets]
    resets_on_device = device_of(emissions).move(resets)

    def propagate(message: Array, t: int) -> Array:
        """Move messages (..., K, segments) on to step t. A new sequence forgets the last state."""
        following = ring.matmul(propagator, message)
        if not has_reset[t]:
            return following
        total = ring.sum(message, axis=-2, keepdims=True)
        return xp.where(resets_on_device[t, :], total, following)

    def normalize(values: Array, axis: int | tuple[int, ...]) -> Array:
        return ring.divide(values, ring.sum(values, axis=axis, keepdims=True))

    # First sweep: the transfer matrices, with axes (state before, state at the end, segment).
    transfer = like(np.where(np.eye(n_states), ring.one, ring.zero)[..., None], emissions)
    for t, emission in enumerate(steps):
        transfer = normalize(ring.multiply(propagate(transfer, t), emission), (0, 1))

    # Scan: the message at the end of each segment. The very first step starts a sequence, so every
    # row of a cumulative product is the same.
    transfers = xp.permute_dims(transfer, (2, 0, 1))
    products = scan(lambda early, late: normalize(ring.matmul(early, late), (1, 2)), transfers)
    end_messages = products[:, 0, :].T

    # Second sweep: each segment starts from the end of the one before it.
    message = normalize(
        xp.concat([xp.full_like(end_messages[:, :1], ring.one), end_messages[:, :-1]], axis=1), 0
    )
    messages = []
    for t, emission in enumerate(steps):
        messages.append(propagate(message, t))
        message = normalize(ring.multiply(messages[-1], emission), 0)
    return xp.reshape(xp.stack(messages, axis=2), (n_states, -1))[:, :n_steps]


def _log_potentials(chain: Chain) -> tuple[Array, Array]:
    """Return the log emissions, plus `log_start` at each first step, and the log transitions."""
    log_emissions = chain.log_emissions
    log_start = like(np.maximum(chain.log_start, _LEAST_LOG_TRANSITION), log_emissions)
    log_transition = like(np.maximum(chain.log_transition, _LEAST_LOG_TRANSITION), log_emissions)
    is_first = device_of(log_emissions).move(chain.is_first)
    with_start = log_emissions + log_start[:, None]
    return namespace(log_emissions).where(is_first, with_start, log_emissions), log_transition


def forward(chain: Chain) -> Filtered:
    """Run the forward algorithm, which filters the states and gives the log evidence."""
    xp = namespace(chain.log_emissions)
    log_emissions, log_transition = _log_potentials(chain)
    transition = xp.exp(log_transition)
    largest = xp.max(log_emissions, axis=0)
    emissions = xp.exp(xp.maximum(log_emissions - largest, _LEAST_LOG_EMISSION))
    predicted = _messages(_sum_product(xp), transition.T, emissions, chain.is_first)
    filtered = predicted * emissions
    evidence = xp.sum(filtered, axis=0)
    filtered /= evidence
    return Filtered(transition, emissions, predicted, filtered, xp.sum(xp.log(evidence) + largest))


def forward_backward(chain: Chain) -> StatePosterior:
    """Return the states' marginal probabilities, and the expected counts that the M step needs."""
    transition, emissions, predicted, filtered, log_evidence = forward(chain)
    xp = namespace(emissions)
    # The backward pass is a forward pass over the reversed steps.
    is_last_reversed = np.roll(chain.is_first, -1)[::-1]
    backward = _messages(_sum_product(xp), transition, xp.flip(emissions, axis=1), is_last_reversed)
    probabilities = filtered * xp.flip(backward, axis=1)
    probabilities /= xp.sum(probabilities, axis=0)
    # The probability of state i and then j is filtered[i] * transition[i, j] * ratios[j].
    is_first = like(chain.is_first, probabilities)
    ratios = probabilities / predicted * (1 - is_first)
    pairs = filtered[:, :-1] @ ratios[:, 1:].T if chain.is_first.size > 1 else 0.0
    return StatePosterior(probabilities, probabilities @ is_first, transition * pairs, log_evidence)


def viterbi(chain: Chain) -> Array:
    """Return the most probable path of states, with shape (T,)."""
    xp = namespace(chain.log_emissions)
    log_emissions, log_transition = _log_potentials(chain)
    log_emissions = log_emissions - xp.max(log_emissions, axis=0)
    best = _messages(_max_sum(xp), log_transition.T, log_emissions, chain.is_first) + log_emissions
    # The back-pointers give each step's best state, for each state that the next step might have.
    pointers = [
        xp.argmax(best + log_transition[:, k, None], axis=0) for k in range(log_emissions.shape[0])
    ]
    is_last = device_of(best).move(np.roll(chain.is_first, -1)[:, None])
    choices = xp.where(is_last, xp.argmax(best, axis=0)[:, None], xp.stack(pointers, axis=1))
    return xp.flip(follow_choices(xp.flip(choices, axis=0)))


def follow_choices(choices: Array) -> Array:
    """Return the path (T,) on which step t has the state ``choices[t, previous state]``.

    All entries of ``choices[0]`` must be equal, because the first step has no previous state.
    """
    xp = namespace(choices)
    return scan(lambda early, late: xp.take_along_axis(late, early, axis=1), choices)[:, 0]
