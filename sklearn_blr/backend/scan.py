"""Recurrences over time without a loop over it: pairs are joined, level by level."""

from __future__ import annotations

from collections.abc import Callable

from sklearn_blr.backend.arrays import Array, namespace


def interleaved(even: Array, odd: Array) -> Array:
    """Along the first axis. `even` may have one more."""
    xp, count = namespace(even), odd.shape[0]
    pairs = xp.reshape(xp.stack([even[:count, ...], odd], axis=1), (2 * count, *odd.shape[1:]))
    return pairs if count == even.shape[0] else xp.concat([pairs, even[count:, ...]])


def scan(join: Callable[[Array, Array], Array], items: Array) -> Array:
    """Item t becomes the join of items 0 to t. `join` is associative, and takes batches."""
    count = items.shape[0]
    if count < 2:
        return items
    odd = scan(join, join(items[: count - 1 : 2, ...], items[1::2, ...]))
    even = items[:1, ...]
    if count > 2:
        later = join(odd[: (count - 1) // 2, ...], items[2::2, ...])
        even = namespace(items).concat([even, later])
    return interleaved(even, odd)
