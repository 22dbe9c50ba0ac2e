"""Helpers for messages that name a cause and a place."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from caffe._core import Error


class FileError(Error, OSError):
    """Also what pycaffe's programs catch for a file that they cannot use."""


class MissingFileError(FileError, FileNotFoundError):
    pass


class ArgumentError(Error, ValueError):
    """Also what they catch for a name or values that do not fit."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near."""
    by_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_case, n=1)
    return f'. Did you mean "{by_case[nearest[0]]}"?' if nearest else ""


def some_of(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(every[:5]) + (f" and {len(every) - 5} more" if len(every) > 5 else "")


@contextmanager
def at_place(place: object) -> Iterator[None]:
    """Say where the errors of a block come from."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{place}: {error}") from None
