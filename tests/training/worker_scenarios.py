"""Programs that run alone or under torchrun, where each worker has a folder of its own.

python -m torch.distributed.run ... worker_scenarios.py NAME... leaves each one's result, or error,
in RANK/results.pickle. They train on batches of WHOLE records, whatever the number of workers.
"""

import contextlib
import os
import pickle
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

import caffe
from caffe import _core
from caffe import layers as L
from caffe.data import readers, sources
from caffe.training.solver import Solver

WHOLE, RECORDS = 24, 100
RANK, COUNT = caffe.solver_rank(), caffe.solver_count()
BATCH = WHOLE // COUNT
FILLER = {"weight_filler": {"type": "gaussian", "std": 0.1}}
TRAIN, TEST = ({"include": {"phase": phase}} for phase in (caffe.TRAIN, caffe.TEST))
SETTINGS = {"base_lr": 0.05, "momentum": 0.9, "random_seed": 1}

_random = np.random.default_rng(0)
X = _random.integers(256, size=(RECORDS, 3, 8, 8), dtype=np.uint8)
Y = _random.integers(4, size=RECORDS)


class Counting(caffe.Layer):
    """A source that takes its part, has a state of its own, and can be made to fail."""

    fails_at = None

    def setup(self, bottom, top):
        self.place = RANK * BATCH
        top[0].reshape(BATCH, 3, 8, 8)
        top[1].reshape(BATCH)

    def forward(self, bottom, top):
        if self.fails_at == self.place // WHOLE:
            raise ZeroDivisionError("as planned")
        rows = np.arange(self.place, self.place + BATCH) % RECORDS
        top[0].data[...], top[1].data[...] = X[rows] / 255, Y[rows]
        self.place += WHOLE

    def save_state(self):
        return str(self.place).encode()

    def restore_state(self, state):
        self.place = int(state)


class Constant(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(BATCH, 5)
        top[1].reshape(BATCH)


def python(name):
    return L.Python(module="worker_scenarios", layer=name, ntop=2)


def arrays(x=X, y=Y, batch=BATCH, transform=None, **settings):
    np.savez(name := f"{len(list(Path().glob('*.npz')))}.npz", x=x, y=y)
    transform = {"scale": 1 / 255} | (transform or {})
    return L.Data(source=name, batch_size=batch, transform_param=transform, ntop=2, **settings)


def hdf5(y=Y, batch=BATCH):
    for index, rows in enumerate(np.split(np.arange(RECORDS), [37])):
        with h5py.File(f"{index}.h5", "w") as file:
            file["x"], file["y"] = X[rows] / 255, y[rows]
    Path("list.txt").write_text("0.h5\n1.h5\n")
    return L.HDF5Data(source="list.txt", batch_size=batch, shuffle=True, ntop=2)


def memory(batch=BATCH):
    return L.MemoryData(batch_size=batch, channels=3, height=8, width=8, ntop=2)


def pictures():
    for index, (image, label) in enumerate(zip(X, Y, strict=True)):
        (folder := Path("pictures", str(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{index}.png")
    transform = {"scale": 1 / 255, "crop_size": 6, "random_resized_crop": True, "mirror": True}
    return L.Data(source="pictures", batch_size=BATCH, transform_param=transform, ntop=2)


def net(source, middle=lambda x: x, width=8, **loss):
    spec = caffe.NetSpec()
    spec.x, spec.y = source
    spec.hidden = L.InnerProduct(middle(spec.x), num_output=width, **FILLER)
    spec.scores = L.InnerProduct(L.TanH(spec.hidden), num_output=4, **FILLER)
    spec.loss = L.SoftmaxWithLoss(spec.scores, spec.y, loss_param=loss)
    ignored = {name: loss[name] for name in loss.keys() & {"ignore_label"}}
    spec.accuracy = L.Accuracy(spec.scores, spec.y, accuracy_param=ignored)
    return spec


def solver_of(spec, **fields):
    return caffe.get_solver(spec, **SETTINGS | fields)


def weights(net):
    return np.concatenate([blob.data.ravel() for blobs in net.params.values() for blob in blobs])


class Watch(caffe.Monitor):
    def __init__(self):
        self.numbers = []

    def trained(self, solver, losses):
        self.numbers += losses

    def displayed(self, solver, outputs):
        self.numbers += [value.item() for value in outputs.values() if value.size == 1]

    def tested(self, solver, net_index, scores):
        self.displayed(solver, scores)


def stepped(solver, iterations=6):
    solver.monitors.append(watch := Watch())
    solver.step(iterations)
    return weights(solver.net), np.array(watch.numbers)


def trained(spec, **fields):
    return stepped(solver_of(spec, display=3, **fields))


def rule(kind):
    momentum = 0 if kind in ("AdaGrad", "RMSProp") else 0.9
    fields = {"iter_size": 2, "clip_gradients": 0.5, "weight_decay": 0.01, "ema_decay": 0.5}
    solver = solver_of(net(arrays()), type=kind, momentum=momentum, delta=1e-3, **fields)
    return *stepped(solver), solver.averages[0].data


def augmented():
    transform = {"crop_size": 6, "pad": 1, "mirror": True, "brightness": 0.3, "hue": 0.1}
    transform |= {"erase_probability": 0.5, "mixup_alpha": 0.4, "cutmix_alpha": 1}
    return trained(net(arrays(transform=transform, rand_skip=50)))


def random_layers():
    pool = partial(L.Pooling, pool="STOCHASTIC", kernel_size=2, stride=2)
    return trained(net(arrays(), lambda x: L.Dropout(pool(x))))


def dummy_data():
    def spec(batch):
        shapes = [{"dim": [batch, 5]}, {"dim": [batch, 2]}]
        x, y = L.DummyData(shape=shapes, data_filler={"type": "gaussian"}, ntop=2)
        return L.EuclideanLoss(L.InnerProduct(x, name="fc", num_output=2, **FILLER), y)

    tests = {"test_net": spec(3), "test_iter": [5], "test_interval": 2}
    return stepped(caffe.get_solver(train_net=spec(BATCH), lr_policy="fixed", **SETTINGS | tests))


def few_labels():
    """Some workers have none, and some batches have fewer than there are workers."""
    return np.where(np.isin(np.arange(RECORDS), [0, 1, 2, 3, 9, 30, 90]), Y, 9)


def ignored_labels():
    return trained(net(arrays(y=few_labels(), shuffle=False), ignore_label=9), iter_size=2)


def ignored_labels_in_python():
    solver = solver_of(net(hdf5(few_labels()), ignore_label=9), display=2, iter_size=2)
    stepped(solver, 2)
    if RANK == 0:  # a look or a pass of one worker's own involves no other
        assert np.isfinite(solver.net.blobs["hidden"].diff).all()
        solver.net.forward(start="hidden")
    return stepped(solver)


def summed_losses():
    spec = net(arrays(), normalization="NONE")
    spec.total = L.Reduction(spec.hidden, operation="SUMSQ", loss_weight=0.1)
    spec.mean = L.Reduction(spec.scores, operation="MEAN", loss_weight=2)
    spec.each = L.AbsVal(spec.scores, loss_weight=0.1)
    return trained(spec, base_lr=1e-3)


def wide_net():
    def middle(x):
        for width in (8, 8, 1400):
            x = L.TanH(L.InnerProduct(x, num_output=width, **FILLER))
        return x

    return net(arrays(), middle, 300)


def buckets():
    solver = solver_of(wide_net())
    assert len(solver._core.bucket_sizes()) == (2 if COUNT > 1 else 0)
    return stepped(solver, 3)


def streamed():
    read, room = [], sources.MOST_RESIDENT_BYTES
    original = readers.FolderReader.read
    readers.FolderReader.read = lambda self, index: read.append(index) or original(self, index)
    sources.MOST_RESIDENT_BYTES = 0
    try:
        spec = net(pictures())
        spec.x.fn.params["shuffle"] = False
        solver = solver_of(spec)
        solver.step(0)
        del read[:]
        result = stepped(solver, 4)
    finally:
        readers.FolderReader.read, sources.MOST_RESIDENT_BYTES = original, room
    first_window = read[: RECORDS // BATCH * BATCH]
    expected = [(n * WHOLE + RANK * BATCH + i) % RECORDS for n in range(RECORDS // BATCH) for i in range(BATCH)]  # fmt: skip
    assert sorted(first_window) == sorted(expected)
    return result


def in_memory():
    tests = {"test_net": net(memory(6)), "test_iter": [5], "test_interval": 2}
    solver = caffe.get_solver(train_net=net(memory()), lr_policy="fixed", **SETTINGS | tests)
    for each in (solver.net, *solver.test_nets):
        each.set_input_arrays(X[:96] / 255, Y[:96])
    return stepped(solver)


def tests():
    nets = [net(arrays(batch=7)), net(arrays(y=few_labels(), batch=7), ignore_label=9)]
    nets += [net(hdf5(batch=9)), net(arrays(batch=64)), net(arrays(batch=5))]
    param = caffe.proto.caffe_pb2.SolverParameter(
        train_net_param=net(arrays()).to_proto(),
        test_net_param=[spec.to_proto() for spec in nets],
        test_iter=[0, 0, 4, 0, 1],
        lr_policy="fixed",
    )
    return stepped(solver_of(param, test_interval=2))


def by_hand():
    solver = solver_of(net(arrays()))
    for _ in range(3):
        solver.net.clear_param_diffs()
        solver.net.forward()
        solver.net.backward()
        solver.apply_update()
    seen = []
    if RANK == 0:  # as Caffe's script times its first worker
        solver.add_callback(lambda: None, lambda: seen.append(solver.learnables[0].diff.copy()))
    return *stepped(solver, 2), solver.workers.broadcast("tell", np.array(seen))


def meddling_leader():
    solver = solver_of(net(arrays()), test_iter=[2], test_interval=2)
    solver.step(2)
    if RANK == 0:
        solver.net.forward()
        solver.test_nets[0].forward()
        solver.learnables[0].data[...] *= 2
    solver.test()
    return stepped(solver, 3)[:1]


def fine_tuned():
    if RANK == 0:
        caffe.set_random_seed(5)
        caffe.Net(net(arrays()), caffe.TRAIN).save("start.caffemodel")
    return trained(net(arrays()), weights="start.caffemodel")


def fitted():
    spec = net(L.Input(shape=[{"dim": [1, 3, 8, 8]}, {"dim": [1]}], ntop=2))
    fields = {"validation": 0.2, "keep_best": "loss", "patience": 2, "ema_decay": 0.5}
    watch = Watch()
    model = caffe.fit(spec, X / 255, Y, epochs=30, batch_size=BATCH, monitors=[watch], **SETTINGS | fields)  # fmt: skip
    assert len(watch.numbers) < 30 * 4
    return (model.predict(X / 255),)


def small():
    """With few kernels, for the emulator."""
    spec = caffe.NetSpec()
    spec.x, spec.y = arrays(X[:, :, 0, 0] // 200 * 200)
    spec.scores = L.Bias(L.Dropout(spec.x))
    spec.loss = L.SigmoidCrossEntropyLoss(spec.scores, spec.x, loss_param={"normalization": "VALID", "ignore_label": 0})  # fmt: skip
    return stepped(solver_of(spec), 3)


# Their results are those of one worker.
ALIKE = {
    **{kind: partial(rule, kind) for kind in (c._TYPE for c in Solver.__subclasses__())},
    "hdf5_data": lambda: trained(net(hdf5(few_labels()), ignore_label=9)),
    "python_source": lambda: trained(net(python("Counting"))),
} | {
    f.__name__: f
    for f in (augmented, random_layers, dummy_data, ignored_labels, ignored_labels_in_python, summed_losses, buckets, streamed, in_memory, tests, by_hand, meddling_leader, fine_tuned, fitted, small)
}  # fmt: skip


def unseeded():
    caffe.set_random_seed(RANK)
    return trained(net(arrays(), L.Dropout), random_seed=-1)


def batch_norm():
    solver = solver_of(net(arrays(shuffle=False), partial(L.BatchNorm, name="norm")))
    solver.step(1)
    return [blob.data for blob in solver.net.params["norm"]]


def resumed():
    """From the disk of the last worker alone."""
    make = partial(solver_of, net(python("Counting"), L.BatchNorm), snapshot_prefix="run")
    first = make(snapshot=3, ema_decay=0.5)
    unbroken = stepped(first, 5)[0]
    files = first.workers.broadcast("tell", {p: p.read_bytes() for p in Path().glob("run_iter*")})
    for path, content in files.items():
        path.write_bytes(content) if RANK == COUNT - 1 else path.unlink(missing_ok=True)
    second = make(ema_decay=0.5)
    second.resume()
    return unbroken, stepped(second, 5 - second.iter)[0], second.iter, len(files)


def recurrent():
    """Each worker carries states of its own, which another number of workers cannot take."""
    spec = caffe.NetSpec()
    spec.x = L.DummyData(shape={"dim": [2, BATCH, 3]}, data_filler={"type": "gaussian"})
    spec.goes_on = L.DummyData(shape={"dim": [2, BATCH]}, data_filler={"value": 1})
    spec.states = L.LSTM(spec.x, spec.goes_on, recurrent_param={"num_output": 2} | FILLER)
    spec.loss = L.Reduction(spec.states, operation="MEAN", loss_weight=1)
    first, second = (solver_of(spec, snapshot=2, snapshot_prefix="run") for _ in range(2))
    first.step(3)
    second.restore(Path(os.environ.get("RECURRENT", "."), "run_iter_2.solverstate"))
    second.step(1)
    return weights(first.net), weights(second.net)


def saved(state=None):
    solver = solver_of(net(arrays(), L.Dropout), type="Adam", delta=1e-3, snapshot_prefix="run")
    if state:
        solver.restore(state)
    solver.step(3)
    solver.snapshot()
    return weights(solver.net)


def ending(solver):
    """How solve ends, and what it leaves."""
    try:
        message = solver.solve()
    except BaseException as error:
        message = f"{type(error).__name__}: {error}"
    files = sorted(path.name for path in Path().glob("run_*"))
    return message, solver.iter, files, weights(solver.net)


def spoilt(source, spoil):
    """The last worker's data goes bad after the workers have compared theirs."""
    solver = solver_of(net(source, ignore_label=9), max_iter=9, snapshot_prefix="run")
    solver.step(2)
    solver.monitors.append(monitor := caffe.Monitor())
    monitor.displayed = lambda *_: RANK == COUNT - 1 and solver.iter == 4 and spoil(solver)
    solver.param.display = 1
    return ending(solver)


def fail_in_python(solver):
    solver.net.layers[0].fails_at = 4


def fail_among_callbacks(solver):
    solver.add_callback(lambda: None, lambda: None)
    fail_in_python(solver)


def feed_nan(solver):
    solver.net.layers[0].forward = lambda _, top: top[0].data.fill(np.nan)


def inputs():
    return L.Input(shape=[{"dim": [BATCH, 5]}, {"dim": [BATCH]}], ntop=2)


def refusal(make):
    try:
        make().step(1)
    except caffe.Error as error:
        return str(error)


def out_of_step():
    solver = solver_of(net(arrays()), test_iter=[1], test_interval=9)
    solver.step(1)
    return solver.test() if RANK else solver.step(1)


def same_batches():
    warnings = []
    caffe.support.logs.log.addFilter(note := lambda record: warnings.append(record.msg) or True)
    solver_of(net(python("Constant"))).step(1)
    caffe.support.logs.log.removeFilter(note)
    return [message for message in warnings if "same batch" in message]


OTHERS = {
    "bad_label": lambda: spoilt(inputs(), lambda s: s.net.blobs["y"].data.fill(7)),
    "bad_data": lambda: spoilt(inputs(), lambda s: s.net.blobs["x"].data.fill(np.nan)),
    "diverged": lambda: spoilt(inputs(), lambda s: s.net.params["scores"][1].data.fill(np.inf)),
    "bad_layer": lambda: spoilt(python("Counting"), fail_in_python),
    "bad_layer_among_callbacks": lambda: spoilt(python("Counting"), fail_among_callbacks),
    "bad_data_from_python": lambda: spoilt(python("Counting"), feed_nan),
    "stopped": lambda: spoilt(inputs(), Solver.stop),
    "interrupted": lambda: spoilt(inputs(), lambda _: signal.raise_signal(signal.SIGINT)),
    "other_rate": lambda: refusal(lambda: solver_of(net(arrays()), base_lr=1 + RANK)),
    "other_batch": lambda: refusal(lambda: solver_of(net(arrays(batch=2 + RANK)))),
    "other_net": lambda: refusal(lambda: solver_of(net(arrays(), width=2 + RANK))),
    "other_count": lambda: refusal(lambda: solver_of(net(arrays(X[RANK:], Y[RANK:])))),
    "other_label": lambda: refusal(lambda: solver_of(net(arrays(y=np.r_[Y[:-1], RANK])))),
    "no_file": lambda: refusal(lambda: solver_of("absent" if RANK == 1 else net(arrays()))),
    "odd_mixup": lambda: refusal(lambda: solver_of(net(arrays(batch=3, transform={"mixup_alpha": 1})))),
    "out_of_step": lambda: refusal(out_of_step),
    "threads": _core.cpu_threads,
    "resumed_from_one": lambda: saved(os.environ["CHECKPOINT"]),
} | {f.__name__: f for f in (unseeded, batch_norm, resumed, recurrent, saved, same_batches)}  # fmt: skip


def run(name, folder):
    (folder := Path(folder, name)).mkdir(parents=True)
    with contextlib.chdir(folder):
        return (ALIKE | OTHERS)[name]()


def main(names):
    results = {}
    for name in names:
        try:
            results[name] = run(name, str(RANK))
        except Exception:
            results[name] = RuntimeError(traceback.format_exc())
    Path(str(RANK), "results.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:] or ALIKE | OTHERS)
