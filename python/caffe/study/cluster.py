"""Runs on Dask workers, which get the data and the code from us and share no disk."""

import secrets
from typing import Any

from caffe._core import Error
from caffe.study.data import StudyData
from caffe.study.design import Run
from caffe.study.scheduling import Finished, Resources, least_busy
from caffe.study.training import Result, train

try:
    import distributed
except ImportError:
    raise Error('a cluster needs Dask: run pip install ".[cluster]" in the qcaffe folder') from None


class _DataPlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """Reaches every worker, also one that joins or restarts later."""

    def __init__(self, data: StudyData) -> None:
        self.data = data


def _work(run: Run, plugin: str, resources: Resources) -> Result:
    with least_busy(resources) as backend:
        return train(run, distributed.get_worker().plugins[plugin].data, backend)


def on_cluster(runs: list[Run], data: StudyData, resources: Resources) -> Finished:
    try:
        client = distributed.Client(resources.scheduler, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"cannot reach the Dask scheduler at {resources.scheduler}: {error}") from None
    with client:
        name = f"qcaffe-{secrets.token_hex(8)}"
        client.register_plugin(_DataPlugin(data), name)
        try:
            pending: dict[Any, Run] = {
                client.submit(
                    _work, run, name, resources, key=f"{name}-{run.name}", priority=-index
                ): run
                for index, run in enumerate(runs)
            }
            for future in distributed.as_completed(list(pending), loop=client.loop):
                yield pending.pop(future), future.result()
                future.release()
        finally:
            client.unregister_worker_plugin(name)
