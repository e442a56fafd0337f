"""A parallel prefix scan, which solves a recurrence over n times in O(log n) array operations."""

from __future__ import annotations

from collections.abc import Callable

from sklearn_blr.backend.arrays import Array, namespace


def interleaved(even: Array, odd: Array) -> Array:
    """Alternate the items of two arrays along the first axis. `even` may have one item more."""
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
