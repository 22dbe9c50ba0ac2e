"""Progress bars in a terminal."""

from typing import IO, cast

from rich import progress
from rich.console import Console

from caffe.support.logs import LogStream


def new_bar(*columns: str | progress.ProgressColumn, disable: bool = False) -> progress.Progress:
    """A bar and these columns on standard error. Its console prints users' text as it is."""
    return progress.Progress(
        progress.BarColumn(bar_width=None),
        *columns,
        console=Console(
            file=cast(IO[str], LogStream()),
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
        ),
        auto_refresh=False,  # a drawing thread would take a core from training
        transient=True,
        redirect_stderr=False,  # the console writes to it
        disable=disable,
    )
