"""Several workers on the loopback interface. Starting them is slow, so each launch does much."""

import importlib.util
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import worker_scenarios as scenarios

import caffe
from caffe.cli import main
from caffe.engine.launch import launch
from caffe.support.cores import usable_cores
from support import ROOT, assert_close, run_python, write

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]  # fmt: skip
PATH = os.pathsep.join(str(ROOT / folder) for folder in ("tests/training", "tests", "tools"))
LOST = "caffe: a worker has died or cannot be reached"


def environment(**variables):
    ours = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": PATH, "CAFFE_WORKER_TIMEOUT": "600"}
    return os.environ | {"CAFFE_NUM_THREADS": ""} | ours | variables


def start(command, log="log", **variables):
    with Path(log).open("w") as file:
        return subprocess.Popen(command, env=environment(**variables), stderr=file, stdout=file)


@pytest.fixture
def processes():
    """Ends those that a test leaves. A launcher has to end its workers."""
    yield (started := [])
    for process in started:
        process.send_signal(signal.SIGKILL if hasattr(process, "rank") else signal.SIGTERM)
    for process in started:
        process.wait(600)


def by_hand(count, *arguments, **variables):
    """As on so many machines, with nobody to end the others when one fails."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    variables |= address | {"WORLD_SIZE": str(count)}
    command = [sys.executable, *map(str, arguments)]
    workers = [start(command, f"log{rank}", RANK=str(rank), **variables) for rank in range(count)]
    for rank, worker in enumerate(workers):
        worker.rank = rank
    return workers


def wait_for(text, log, process):
    while text not in Path(log).read_text():
        assert process.poll() is None, Path(log).read_text()
        time.sleep(0.02)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Each scenario's results in three workers."""
    folder = tmp_path_factory.mktemp("workers")
    scenarios.run("saved", folder / "alone")
    state = str(folder / "alone/saved/run_iter_3.solverstate")
    command = [*TORCHRUN, "--nproc-per-node=3", scenarios.__file__]
    done = subprocess.run(
        command,
        env=environment(CHECKPOINT=state, GLOG_minloglevel="1"),
        cwd=folder,
        capture_output=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr.decode()
    results = [pickle.loads((folder / f"{rank}/results.pickle").read_bytes()) for rank in range(3)]

    def of(name):
        for own in results:
            if isinstance(own[name], Exception):
                raise own[name]
        return [own[name] for own in results]

    of.folder = folder
    return of


def assert_same(results):
    for other in results[1:]:
        np.testing.assert_equal(other, results[0])


@needs_torch
class TestThreeWorkers:
    @pytest.mark.parametrize("name", scenarios.ALIKE)
    def test_they_train_as_one_with_the_whole_batch(self, three, name):
        assert_same(results := three(name))
        for actual, expected in zip(results[0], scenarios.run(name, "alone"), strict=True):
            assert_close(actual, expected, 1e-5)

    def test_an_unseeded_run_has_one_seed(self, three):
        assert_same(results := three("unseeded"))
        assert_close(results[0][0], scenarios.run("unseeded", "alone")[0], 1e-5)

    def test_batch_norm_is_each_ones_and_its_statistics_are_averaged(self, three):
        assert_same(results := three("batch_norm"))
        parts = scenarios.X[: scenarios.WHOLE].reshape(3, -1, 3, 64) / 255
        assert_close(results[0][0], parts.mean((1, 3)).mean(0), 1e-5)
        assert_close(results[0][1], parts.var((1, 3), ddof=1).mean(0), 1e-5)
        assert results[0][2] == 1

    def test_resuming_needs_no_shared_disk_and_restores_each_ones_state(self, three):
        for unbroken, resumed, iteration, files in three("resumed"):
            assert (iteration, files) == (5, 2)
            np.testing.assert_array_equal(resumed, unbroken)

    def test_carried_states_resume_or_start_anew(self, three, monkeypatch, capsys):
        for unbroken, resumed in three("recurrent"):
            np.testing.assert_array_equal(resumed, unbroken)
        monkeypatch.setenv("RECURRENT", str(three.folder / "0/recurrent"))
        scenarios.recurrent()
        assert "another number of workers" in capsys.readouterr().err

    def test_a_snapshot_resumes_with_another_number_of_workers(self, three):
        expected = scenarios.saved(three.folder / "alone/saved/run_iter_3.solverstate")
        assert_close(three("resumed_from_one")[2], expected, 1e-5)
        assert_close(scenarios.saved(three.folder / "0/saved/run_iter_3.solverstate"), expected, 1e-5)  # fmt: skip

    @pytest.mark.parametrize(("name", "message", "is_saved"), [
        ("bad_label", 'Error: worker 2: .*layer "loss": label 7 is out of range', True),
        ("bad_data", "DivergedError: worker 2: training diverged.* iteration 4. The data of", True),
        ("diverged", "DivergedError: worker 2: training diverged.* iteration 4. The weights", False),
        ("bad_layer", "(Error: worker 2: )?ZeroDivisionError: as planned", True),
        ("bad_layer_among_callbacks", "(Error: worker 2: )?ZeroDivisionError: as planned", True),
        ("bad_data_from_python", "DivergedError: worker 2: training diverged.* The data of", True),
        ("stopped", "None", True),
        ("interrupted", "KeyboardInterrupt", True),
    ])  # fmt: skip
    def test_what_ends_one_ends_all_at_the_same_iteration(self, three, name, message, is_saved):
        snapshot = ["run_iter_4.caffemodel", "run_iter_4.solverstate"] * is_saved
        for rank, (ending, iteration, files, _) in enumerate(results := three(name)):
            assert re.match(message.replace('"loss"', '"(loss|accuracy)"'), str(ending))
            assert iteration == 4
            assert files == ([] if rank else [*snapshot, "run_metrics.csv", "run_run.log"])
        assert_same([result[3] for result in results[: 2 + is_saved]])

    @pytest.mark.parametrize(("name", "message"), [
        ("other_rate", "workers 0 and 1 differ in the solver's base_lr: 1 and 2"),
        ("other_batch", 'differ in the data_param.batch_size of layer 0, "x", of the training net: 2 and 3'),
        ("other_net", '"hidden", of the training net'),
        ("other_count", "differ in the number of records of layer 0"),
        ("other_label", "differ in the records of layer 0"),
        ("no_file", "worker 1: cannot read absent"),
        ("odd_mixup", "need an even batch_size"),
        ("out_of_step", "worker 0 is about to go on, and worker 1 to "),
    ])  # fmt: skip
    def test_mistakes_are_refused_by_all(self, three, name, message):
        for refusal in three(name):
            assert message in refusal

    def test_a_source_that_takes_no_part_is_warned_of(self, three):
        assert len(three("same_batches")[0]) == 1

    def test_they_share_the_cores(self, three):
        assert three("threads") == [max(usable_cores() // 3, 1)] * 3


class Killing(caffe.Layer):
    """Kills the last worker in its fifth pass, once."""

    passes = 0

    def forward(self, bottom, top):
        self.passes += self.phase == caffe.TRAIN
        if caffe.solver_rank() == 1 and self.passes == 5 and Path("doomed").exists():
            Path("doomed").unlink()
            os.kill(os.getpid(), signal.SIGKILL)


def project(prefix="run", kills=False, **fields):
    spec = scenarios.net(scenarios.arrays(batch=4), lambda x: caffe.layers.Dropout(caffe.layers.BatchNorm(x)))  # fmt: skip
    if kills:
        spec.killing = caffe.layers.Python(module="test_workers", layer="Killing", ntop=0)
    if not Path("net.prototxt").exists():
        write("net.prototxt", spec.to_proto())
    fields = {"net": "net.prototxt", "snapshot_prefix": prefix} | fields
    param = caffe.proto.caffe_pb2.SolverParameter(lr_policy="fixed", **scenarios.SETTINGS | fields)
    return ["train", "--cpu", "--solver", write(f"{prefix}.prototxt", param)]


@needs_torch
def test_a_killed_job_restarts_and_ends_with_the_same_bits(processes):
    fields = {
        "kills": True,
        "max_iter": 9,
        "snapshot": 3,
        "display": 1,
        "test_iter": [3],
        "test_interval": 3,
    }
    processes += by_hand(2, "-m", "caffe", *project("unbroken", **fields))
    assert [process.wait(600) for process in processes] == [0, 0]
    assert Path("log0").read_text().count("Optimization Done") == 1
    assert "Iteration" not in Path("log1").read_text()

    Path("doomed").touch()
    flags = ["--nproc-per-node=2", "--max-restarts=1", "-m", "caffe"]
    processes.append(start([*TORCHRUN, *flags, *project("broken", **fields), "--resume"]))
    assert processes[-1].wait(600) == 0, Path("log").read_text()
    log = Path("log").read_text()
    assert log.count(LOST) == log.count("Resuming from broken_iter_3") == 1
    assert "Traceback" not in log and "differ" not in log
    for ending in ("iter_9.caffemodel", "metrics.csv"):
        assert Path(f"broken_{ending}").read_bytes() == Path(f"unbroken_{ending}").read_bytes()


@needs_torch
@pytest.mark.parametrize(("count", "rank", "number"), [(4, 3, signal.SIGKILL), (2, 1, signal.SIGSTOP), (2, 0, signal.SIGSTOP)])  # fmt: skip
def test_a_dead_or_silent_worker_stops_the_rest(processes, count, rank, number):
    """Without torchrun, the first one has the store."""
    limit = "600" if number == signal.SIGKILL else "3"
    arguments = project(max_iter=10**9, display=1000)
    processes += by_hand(count, "-m", "caffe", *arguments, CAFFE_WORKER_TIMEOUT=limit)
    wait_for("Iteration 0", "log0", processes[0])
    processes[rank].send_signal(number)
    for other in set(range(count)) - {rank}:
        assert processes[other].wait(300) == 1
        lines = Path(f"log{other}").read_text().splitlines()
        assert [line[: len(LOST)] for line in lines if not line.startswith("I")] == [LOST]
    assert not list(Path().glob("run_iter*"))


@needs_torch
def test_the_command_starts_workers_and_passes_signals_on(processes):
    """As --gpu 0,1 does."""
    arguments = project(max_iter=10**9, display=1000, test_iter=[3], test_interval=50)
    code = f"from caffe.cli.launching import run_workers; run_workers(2, {arguments})"
    processes.append(command := start([sys.executable, "-c", code]))
    wait_for("Iteration 0, lr", "log", command)
    command.send_signal(signal.SIGHUP)
    wait_for("Snapshotting solver state", "log", command)
    command.send_signal(signal.SIGINT)
    assert command.wait(600) == 0
    log = Path("log").read_text()
    assert log.count("Optimization stopped early") == log.count("in each of 2 workers") == 1


GPU_WITH_GLOO = """
import contextlib, ctypes, sys, types
import numpy as np, torch, torch.distributed as dist
import caffe, emulator, worker_scenarios
from caffe.training.workers import sums

streams, new_group = [], dist.new_group

def from_dlpack(view):
    '''An emulated GPU's memory is the host's.'''
    assert view.__dlpack_device__() == (2, 0) and streams[-1] == (2, 0)
    pointer = ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype, pointer.argtypes = ctypes.POINTER(ctypes.c_int64), [ctypes.py_object, ctypes.c_char_p]
    tensor = pointer(capsule := view.__dlpack__(), b"dltensor")
    floats = ctypes.c_float * ctypes.c_int64.from_address(tensor[3]).value
    return torch.from_numpy(np.ctypeslib.as_array(floats.from_address(tensor[0])))

@contextlib.contextmanager
def stream(chosen):
    streams.append(chosen)
    yield
    streams.pop()

cuda = types.SimpleNamespace(set_device=id, ExternalStream=lambda *given: given, stream=stream)
sums.torch = types.SimpleNamespace(cuda=cuda, from_dlpack=from_dlpack)
sums.require_nccl = lambda: None
dist.new_group = lambda backend, **rest: new_group(backend="gloo", **rest)
import os; os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["RANK"]
emulator.install()
caffe.set_mode_gpu()
worker_scenarios.main(sys.argv[1:])
"""


@needs_torch
def test_emulated_gpus_train_as_one(processes):
    """With Gloo in NCCL's place."""
    variables = {"CAFFE_CHECK": "off", "CAFFE_PRECISION": "fp32", "CAFFE_KERNEL_DIR": "kernels"}
    processes += by_hand(2, "-c", GPU_WITH_GLOO, "small", **variables)
    assert [process.wait(900) for process in processes] == [0, 0], Path("log0").read_text()
    results = [pickle.loads(Path(f"{rank}/results.pickle").read_bytes())["small"] for rank in "01"]
    assert not isinstance(results[0], Exception), results[0]
    assert_same(results)
    for actual, expected in zip(results[0], scenarios.run("small", "alone"), strict=True):
        assert_close(actual, expected, 1e-5)


def test_a_bucket_leaves_while_backward_goes_on():
    solver, sent = scenarios.solver_of(scenarios.wide_net()), []
    solver._core.join(2, [], lambda view: sent.append(np.from_dlpack(view)), lambda: None, id)
    solver.step(1)
    assert [len(bucket) for bucket in sent] == solver._core.bucket_sizes()
    assert sent[0].ctypes.data + sent[0].nbytes == sent[1].ctypes.data
    steps = [(kernel.name, kernel.step) for kernel in solver.net.runner.core.explain().kernels]
    later = steps[steps.index(("HostStep", "exchange")) :]
    assert "InnerProduct1 backward" in [step for _, step in later]


def test_a_single_worker_does_not_import_pytorch():
    code = f"import sys; from caffe.cli import main; main({project(max_iter=2)}); print('torch' in sys.modules)"
    assert run_python("-c", code, RANK="0", WORLD_SIZE="1").stdout == "False\n"
    assert Path("run_iter_2.caffemodel").exists()


@pytest.fixture
def second_of_two(monkeypatch):
    for name, value in {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("MASTER_ADDR", raising=False)


def test_only_the_first_worker_runs_another_verb(second_of_two, monkeypatch):
    assert main(["new", "mnist/FQReLU-QIP-1", "out"]) == 0
    assert not Path("out").exists()
    monkeypatch.setenv("RANK", "0")
    assert main(["new", "mnist/FQReLU-QIP-1", "out"]) == 0
    assert Path("out").exists()
    assert launch().count == 1


def test_a_worker_never_trains_alone(second_of_two, monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert main(project(max_iter=2)) == 1
    assert "needs PyTorch" in capsys.readouterr().err
    monkeypatch.setenv("RANK", "2")
    assert main(project(max_iter=2)) == 1
    assert "RANK=2, WORLD_SIZE=2" in capsys.readouterr().err
    assert not list(Path().glob("run_*"))


def test_caffes_names_work_or_say_what_to_do(second_of_two):
    assert (caffe.solver_rank(), caffe.solver_count()) == (1, 2)
    caffe.set_solver_rank(1)
    caffe.set_solver_count(2)
    for call in (caffe.NCCL.new_uid, lambda: caffe.NCCL(None, ""), lambda: caffe.set_solver_count(4)):  # fmt: skip
        with pytest.raises(caffe.Error, match="torchrun"):
            call()


@pytest.mark.parametrize(("flag", "expected"), [("3,5", 5), (None, 1), ("0", "too few GPUs"), ("1,1", "twice")])  # fmt: skip
def test_each_worker_takes_its_own_gpu(second_of_two, monkeypatch, flag, expected):
    from argparse import Namespace

    from caffe.cli import devices

    monkeypatch.setattr(devices, "_use_gpu", lambda ordinal: ordinal)
    monkeypatch.setattr(devices.gpus, "visible", lambda: [None] * 8)
    monkeypatch.setattr(devices.device, "has_gpu", lambda _: True)
    if isinstance(expected, int):
        assert devices.choose_device(Namespace(gpu=flag, cpu=False)) == expected
    else:
        with pytest.raises(caffe.Error, match=expected):
            devices.choose_device(Namespace(gpu=flag, cpu=False))
