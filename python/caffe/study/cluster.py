"""Runs on Dask workers, which get the data and the code from us and share no disk."""

import secrets
from typing import Any

from caffe._core import Error
from caffe.study.data import StudyData
from caffe.study.design import Run
from caffe.study.scheduling import Finished, Resources, least_busy
from caffe.study.training import Failure, Result, attempt

try:
    import distributed
except ImportError:
    raise Error('a cluster needs Dask: run pip install ".[cluster]" in the qcaffe folder') from None


class _DataPlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """Reaches every worker, also one that joins or restarts later."""

    def __init__(self, data: StudyData) -> None:
        self.data = data


def _work(run: Run, plugin: str, resources: Resources, starts: int) -> Result | Failure | None:
    """None if it has been started so many times, and has died with its worker in each."""
    client, key = distributed.get_client(), [plugin, f"{run.name}/{starts}"]
    if (started := client.get_metadata(key, 0)) >= starts:
        return None
    client.set_metadata(key, started + 1)
    with least_busy(resources) as backend:
        return attempt(run, distributed.get_worker().plugins[plugin].data, backend)


def _result(future: Any) -> Result | Failure | None:
    try:
        return future.result()  # type: ignore[no-any-return]
    except distributed.KilledWorker:
        return None
    finally:
        future.release()


def on_cluster(runs: list[Run], data: StudyData, resources: Resources) -> Finished:
    try:
        client = distributed.Client(resources.scheduler, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"cannot reach the Dask scheduler at {resources.scheduler}: {error}") from None
    with client:
        name = f"qcaffe-{secrets.token_hex(8)}"
        client.register_plugin(_DataPlugin(data), name)

        def submit(run: Run, starts: int, priority: int = 0) -> Any:
            key = f"{name}-{run.name}-{starts}"
            return client.submit(_work, run, name, resources, starts, key=key, priority=priority)

        try:
            pending = {submit(run, 2, -index): run for index, run in enumerate(runs)}
            suspects = []
            for future in distributed.as_completed(list(pending), loop=client.loop):
                run = pending.pop(future)
                if result := _result(future):
                    yield run, result
                else:
                    suspects.append(run)
            # A run that kills its worker takes its neighbours along, so each now goes alone.
            for run in suspects:
                died = Failure("its worker died each time, perhaps for want of memory")
                yield run, _result(submit(run, 1)) or died
        finally:
            client.unregister_worker_plugin(name)
