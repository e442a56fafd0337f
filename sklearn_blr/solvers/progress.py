"""The progress bar behind `verbose`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sklearn_blr.loop import Progress, Report, silent


@contextmanager
def progress_bar(verbose: bool, label: str, unit: str, total: int | None) -> Iterator[Report]:
    """Yield a `Report` that advances a progress bar, or that does nothing unless `verbose`."""
    if not verbose:  # tqdm starts a thread even for a disabled bar.
        yield silent
        return
    from tqdm.auto import tqdm

    with tqdm(desc=label, unit=unit, total=total) as bar:

        def report(progress: Progress) -> None:
            value, change, _ = progress
            bar.set_postfix(loss=f"{value:.6g}", change=f"{change:.1e}", refresh=False)
            bar.update()

        yield report
