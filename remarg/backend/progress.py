"""The progress bar that every long call shows, or leaves out, in the same way."""

from collections.abc import Iterable

from tqdm.auto import tqdm

_QUIET_SECONDS = 3  # unless one was asked for, a call that ends sooner shows no bar


def progress(
    label: str, show: bool | None, items: Iterable | None = None, total: int | None = None
) -> tqdm:
    """Return a bar over some items, or one to update by hand.

    Parameters
    ----------
    show
        The user's `progress_bar`. With None, it appears only on a terminal or in a notebook.
    """
    hidden, delay = (None, _QUIET_SECONDS) if show is None else (not show, 0)
    return tqdm(items, label, total, leave=False, disable=hidden, delay=delay)
