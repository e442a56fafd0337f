"""Solve a recurrence over many time steps without a Python loop over all of them.

A parallel prefix scan takes O(log n) array operations for n steps. It does less work if the steps
are first cut into segments, which are summarised side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sklearn_blr.backend.arrays import Array, device_of, namespace


def interleaved(even: Array, odd: Array) -> Array:
    """Alternate the items of two arrays along the first axis. `even` may have extra items."""
    xp, count = namespace(even), odd.shape[0]
    pairs = xp.reshape(xp.stack([even[:count, ...], odd], axis=1), (2 * count, *odd.shape[1:]))
    return pairs if count == even.shape[0] else xp.concat([pairs, even[count:, ...]])


def scan(join: Callable[[Array, Array], Array], items: Array) -> Array:
    """Return the cumulative joins along the first axis: item t is the join of items 0 to t.

    ``join(earlier, later)`` must be associative, and must accept batches of items.
    """
    count = items.shape[0]
    if count < 2:
        return items
    odd = scan(join, join(items[: count - 1 : 2, ...], items[1::2, ...]))
    even = items[:1, ...]
    if count > 2:
        later = join(odd[: (count - 1) // 2, ...], items[2::2, ...])
        even = namespace(items).concat([even, later])
    return interleaved(even, odd)


def side_by_side(
    values: Array, length: int, *, fill: float = 0, at_start: bool = False
) -> tuple[Array, ...]:
    """Cut the last axis into segments of this `length`, to process them all at once.

    Item t of the result is a copy of step t of every segment, with the shape ``(..., segments)``.
    Steps with the value `fill` complete the last segment or, if `at_start`, the first.
    """
    device = device_of(values)
    xp, (*shape, n_steps) = device.xp, values.shape
    if extra := -n_steps % length:
        padding = xp.astype(xp.full((*shape, extra), fill, device=device.handle), values.dtype)
        values = xp.concat([padding, values] if at_start else [values, padding], axis=-1)
    return tuple(xp.unstack(contiguous(xp.reshape(values, (*shape, -1, length)).mT), axis=-2))


def end_to_end(steps: Sequence[Array]) -> Array:
    """Reverse `side_by_side`. The result keeps the steps that completed a segment."""
    xp = namespace(steps[0])
    return xp.reshape(xp.stack(steps, axis=-2).mT, (*steps[0].shape[:-1], -1))


def contiguous(values: Array) -> Array:
    """Return a copy of the values whose last axis is contiguous in memory."""
    xp = namespace(values)
    return xp.reshape(xp.reshape(values, (-1,), copy=True), values.shape)
