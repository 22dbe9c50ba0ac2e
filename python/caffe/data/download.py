"""Downloads a data set's official files, with checksums and a progress bar."""

import os
from pathlib import Path

import pooch
from rich import progress
from rich.console import Console

from caffe._core import Error
from caffe.data.catalogue import DataSet
from caffe.support.logs import log


class _Bar:
    """A rich task behind the tqdm methods that pooch calls."""

    def __init__(self, display: progress.Progress, name: str) -> None:
        self._display, self._task = display, display.add_task(name, total=None)
        self.total = 0

    def update(self, size: int) -> None:
        self._display.update(self._task, advance=size, total=self.total or None)

    def reset(self) -> None:
        self._display.reset(self._task)

    def close(self) -> None:
        self._display.refresh()


def download(data_set: DataSet, folder: Path) -> None:
    mirror = os.environ.get("CAFFE_DATA_MIRROR")
    base = f"{mirror.rstrip('/')}/{data_set.name}/" if mirror else data_set.url
    log.info("Downloading %s from %s", data_set.name, base)
    pooch.get_logger().setLevel("WARNING")
    console = Console(stderr=True)
    columns = ("{task.description}", progress.BarColumn(), progress.DownloadColumn())
    with progress.Progress(*columns, console=console, disable=not console.is_terminal) as display:
        for name, checksum in data_set.downloads.items():
            downloader = pooch.HTTPDownloader(_Bar(display, name), chunk_size=1 << 16, timeout=30)
            try:
                pooch.retrieve(base + name, checksum, name, folder, downloader=downloader)
            except (OSError, ValueError) as error:
                cause = "its checksum is wrong" if type(error) is ValueError else _cause(error)
                raise Error(
                    f"cannot download {base}{name}: {cause}. If you have the files, run: "
                    f"caffe data {data_set.name} --from FOLDER"
                ) from None


def _cause(error: BaseException) -> str:
    """The innermost error, without the HTTP libraries' wrappers."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error)
