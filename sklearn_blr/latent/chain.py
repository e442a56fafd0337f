"""The forward-backward and Viterbi algorithms, without a Python loop over all time steps.

The T steps are cut into short segments, which are processed side by side. A first sweep computes
each segment's transfer matrix. A prefix scan over those matrices gives the message at the start of
each segment. A second sweep then computes the messages inside the segments. Arrays have the K
states on their first axis, and time on their last.
"""

from __future__ import annotations

import math
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, device_of, like, namespace
from sklearn_blr.backend.scan import contiguous, end_to_end, interleaved, scan, side_by_side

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


class _Step(NamedTuple):
    """The step at one position of each of the S segments."""

    emissions: Array  # (K, S), as probabilities or as their logs
    is_first: Array | None  # (S,), or None if no sequence starts here


def _steps(emissions: Array, is_first: Array, neutral: float) -> list[_Step]:
    """Cut the steps into segments. Steps with the `neutral` emission complete the first one.

    They come before the start of the first sequence, and so affect nothing.
    """
    n_states, n_steps = emissions.shape
    # With at least K steps in a segment, the transfer matrices are no larger than the emissions.
    length = min(max(_SEGMENT_LENGTH, n_states), math.isqrt(n_steps))
    by_position = side_by_side(emissions, length, fill=neutral, at_start=True)
    starts = np.stack(side_by_side(is_first, length, at_start=True))
    on_device = device_of(emissions).move(starts)
    return [
        _Step(by_position[t], on_device[t, :] if has_start else None)
        for t, has_start in enumerate(map(np.any, starts))
    ]


def _messages(propagator: Array, emissions: Array, is_first: Array) -> Array:
    """Return the message into each step from the steps before it, with shape (K, T).

    ``propagator @ message`` moves a message one step on. Each step's message has its own scale.
    """
    xp = namespace(emissions)
    n_states, n_steps = emissions.shape
    steps = _steps(emissions, is_first, 1.0)

    def propagate(message: Array, step: _Step) -> Array:
        """Move messages (..., K, S) on to this step. A new sequence forgets the last state."""
        following = propagator @ message
        if step.is_first is None:
            return following
        return xp.where(step.is_first, xp.sum(message, axis=-2, keepdims=True), following)

    def normalize(values: Array, axis: int | tuple[int, ...]) -> Array:
        return values / xp.sum(values, axis=axis, keepdims=True)

    # First sweep: the transfer matrices, with axes (state before, state at the end, segment).
    transfer = like(np.eye(n_states)[..., None], emissions)
    for step in steps:
        transfer = normalize(propagate(transfer, step) * step.emissions, (0, 1))

    # Scan: the message at the end of each segment. A sequence starts in the first segment, so the
    # rows of a cumulative product differ only in scale.
    transfers = xp.permute_dims(transfer, (2, 0, 1))
    end_messages = scan(lambda early, late: normalize(early @ late, (1, 2)), transfers)[:, 0, :].T

    # Second sweep: each segment starts from the end of the one before it.
    message = normalize(
        xp.concat([xp.ones_like(end_messages[:, :1]), end_messages[:, :-1]], axis=1), 0
    )
    messages = []
    for step in steps:
        messages.append(propagate(message, step))
        message = normalize(messages[-1] * step.emissions, 0)
    return end_to_end(messages)[:, -n_steps:]


def _floored(chain: Chain) -> tuple[Array, Array]:
    """Return the log start (K, 1) and transition (K, K) probabilities, on the emissions' device."""
    log_start, log_transition = (
        like(np.maximum(values, _LEAST_LOG_TRANSITION), chain.log_emissions)
        for values in (chain.log_start[:, None], chain.log_transition)
    )
    return log_start, log_transition


def forward(chain: Chain) -> Filtered:
    """Run the forward algorithm, which filters the states and gives the log evidence."""
    xp = namespace(chain.log_emissions)
    log_start, log_transition = _floored(chain)
    log_emissions = chain.log_emissions + log_start * like(chain.is_first, log_start)
    transition = xp.exp(log_transition)
    largest = xp.max(log_emissions, axis=0)
    emissions = xp.exp(xp.maximum(log_emissions - largest, _LEAST_LOG_EMISSION))
    predicted = _messages(transition.T, emissions, chain.is_first)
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
    backward = _messages(transition, xp.flip(emissions, axis=1), is_last_reversed)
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
    log_start, log_transition = _floored(chain)
    steps = _steps(chain.log_emissions, chain.is_first, 0.0)
    # An outlier's log densities could otherwise be so large that they round the later ones away.
    for log_emissions, _ in steps:
        log_emissions -= xp.max(log_emissions, axis=0)

    def extend(scores: Array, step: _Step) -> Array:
        """Add a step to the best paths. `scores` are their log probabilities, as in `_joined`."""
        best = _joined(scores, log_transition.T[..., None])
        if step.is_first is not None:
            best = xp.where(step.is_first, xp.max(scores, axis=0) + log_start[..., None], best)
        best += step.emissions[:, None, :]
        return best

    # First sweep: the best path through each segment, from each state before it to each last state.
    certain = like(np.where(np.eye(log_start.shape[0]), 0.0, -math.inf), log_start)
    unit = certain[..., None] + xp.zeros_like(steps[0].emissions)
    boundaries = _boundary_states(reduce(extend, steps, unit))

    # Second sweep: only the paths from the state that does come before each segment.
    before = xp.take(certain, boundaries[:-1], axis=1)[:, None, :]
    scores = list(accumulate(steps[:-1], extend, initial=before))
    path = [boundaries[1:]]
    for step, earlier in zip(steps[:0:-1], scores[:0:-1], strict=True):
        into_state = xp.take(log_transition, path[-1], axis=1)
        if step.is_first is not None:
            into_state = xp.where(step.is_first, 0.0, into_state)
        path.append(_best_state(earlier[:, 0, :] + into_state))
    return end_to_end(path[::-1])[-chain.is_first.size :]


def _joined(early: Array, late: Array) -> Array:
    """Return the log probabilities of the best paths through two consecutive runs of steps.

    All three arrays have the axes (last state, state before the run, segment).
    """
    xp = namespace(early)
    best = late[:, :1, :] + early[0, ...]
    for k in range(1, early.shape[0]):
        best = xp.maximum(best, late[:, k : k + 1, :] + early[k, ...])
    return best


def _boundary_states(scores: Array) -> Array:
    """Return the best path's state before the S segments and at the end of each, as (S + 1,).

    Segments are joined in pairs. Once the states around a pair are known, so is the one between its
    halves. A sequence starts in the first segment, so any state will do before it.
    """
    xp, count = namespace(scores), scores.shape[2]
    if count == 1:
        last = _best_state(scores[:, 0, :])
        return xp.concat([xp.zeros_like(last), last])
    early, late = (contiguous(scores[..., start : count - 1 + start : 2]) for start in (0, 1))
    pairs = _joined(early, late)
    outer = _boundary_states(xp.concat([pairs, scores[..., -1:]], axis=2) if count % 2 else pairs)
    ends = outer[None, None, : count // 2 + 1]
    into_middle = xp.take_along_axis(early, ends[..., :-1], axis=1)[:, 0, :]
    from_middle = xp.take_along_axis(late, ends[..., 1:], axis=0)[0, ...]
    return interleaved(outer, _best_state(into_middle + from_middle))


def _best_state(scores: Array) -> Array:
    """Return ``argmax(scores, axis=0)``, which NumPy is slow to compute along a short axis."""
    device = device_of(scores)
    xp, last = device.xp, scores.shape[0] - 1
    ranks = xp.arange(last, -1, -1, dtype=xp.int16, device=device.handle)[:, None]
    is_best = xp.astype(scores == xp.max(scores, axis=0), xp.int16)
    return xp.astype(last - xp.max(is_best * ranks, axis=0), xp.int64)


def follow_choices(choices: Array) -> Array:
    """Return the path (T,) on which step t has the state ``choices[t, previous state]``.

    All entries of ``choices[0]`` must be equal, because the first step has no previous state.
    """
    xp = namespace(choices)
    return scan(lambda early, late: xp.take_along_axis(late, early, axis=1), choices)[:, 0]
