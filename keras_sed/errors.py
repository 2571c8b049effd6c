"""Exceptions for problems that users can fix, and helpers for their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_TRAIN_EXTRA_MODULES = {
    "tensorflow",
    "keras",
    "librosa",
    "sklearn",
    "pandas",
    "matplotlib",
    "tensorflow_serving",
}
_EXTRA_BY_MODULE = dict.fromkeys(_TRAIN_EXTRA_MODULES, "train")
_EXTRA_BY_MODULE |= {"sounddevice": "microphone", "paho": "mqtt", "distributed": "cluster"}


class InputError(ValueError):
    """A file or a setting is invalid. The message names it and the cause. It is a `ValueError`.

    Example:
        ```python
        try:
            events = keras_sed.labels.read("labels.tsv")
        except keras_sed.InputError as error:
            print(error)  # labels.tsv, row 14: offset 2.1 is before onset 3.4
        ```
    """


class MissingExtraError(ImportError):
    """A feature requires an optional dependency that is not installed."""


@contextmanager
def explain_missing_extra() -> Iterator[None]:
    """Turn a failed import of an optional dependency into an error that names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        extra = _EXTRA_BY_MODULE.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        raise MissingExtraError(
            f"this needs {error.name}, which is not installed: install keras-sed[{extra}]"
        ) from error


def format_list(entries: Iterable[object], *, max_count: int = 20) -> str:
    r"""Format up to `max_count` of `entries` as indented lines, to append to a message.

    >>> format_list("abc", max_count=2)
    '\n  a\n  b\n  and 1 more'
    """
    lines = [f"\n  {entry}" for entry in entries]
    remainder = f"\n  and {len(lines) - max_count} more" if len(lines) > max_count else ""
    return "".join(lines[:max_count]) + remainder
