"""Marks the errors that all workers know of, so that none is passed round twice."""

_MARK = "_known_to_all_workers"


def shared(error: BaseException) -> BaseException:
    setattr(error, _MARK, True)
    return error


def is_shared(error: BaseException | None) -> bool:
    """Also if it has been reworded since."""
    return error is not None and (hasattr(error, _MARK) or is_shared(error.__context__))
