"""Any sequence of pycaffe calls leaves a planned net's blobs as they are layer by layer."""

import os
from functools import partial
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, Phase, assume, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import caffe
from caffe import _core
from caffe import layers as L
from caffe.engine.scoring import Tally
from caffe.support.logs import log
from support import GAUSSIAN, give_statistics, solver_from

PRODUCT = {"kernel_size": 3, "pad": 1, "bias_filler": {"type": "gaussian", "std": 0.1}}
PYTHON = {"module": "python_layers", "layer": "Squash"}

# Each keeps 8 channels.
OUT_OF_PLACE = [
    ("QuaternionConvolution", PRODUCT | {"num_output": 2}),
    ("QuaternionConvolution", PRODUCT | {"num_output": 2, "param": {"name": "shared"}}),
    ("Convolution", PRODUCT | {"num_output": 8, "weight_filler": {"type": "xavier"}}),
    ("Convolution", PRODUCT | {"num_output": 8, "group": 8, "weight_filler": {"type": "xavier"}}),
    ("Pooling", {"kernel_size": 3, "pad": 1, "pool": "MAX"}),
    ("Softmax", {}),
    ("Split", {}),
    ("Reshape", {"shape": {"dim": [0, 0, 0, 0]}}),
]
EITHER = [
    ("ReLU", {"negative_slope": 0.25}), ("ReLU", {"negative_slope": -0.5}), ("FQReLU", {}), ("TanH", {}), ("PReLU", {}),
    ("BatchNorm", {"eps": 1}), ("BatchNorm", {"eps": 1, "use_global_stats": True}),
    ("Scale", {"filler": {"type": "uniform", "min": 0.5}, "bias_term": True, "bias_filler": GAUSSIAN}),
    ("Dropout", {"dropout_ratio": 0.2}), ("Dropout", {"phase": caffe.TEST}),
]  # fmt: skip
FUSIBLE = [[OUT_OF_PLACE[0], EITHER[0]], [OUT_OF_PLACE[2], EITHER[5], EITHER[7], EITHER[0]], [OUT_OF_PLACE[2], EITHER[6], EITHER[7]]]  # fmt: skip


def random_net(rng):
    spec, is_image = caffe.NetSpec(), rng.random() < 0.5
    spec.x = top = L.Input(shape={"dim": [2, 1 if is_image else 8, 6, 4]})
    forks = []

    def add(kind, *bottoms, **settings):
        spec[name := f"{kind}{len(spec.tops)}"] = getattr(L, kind)(*bottoms, **settings)
        return spec[name]

    def pick(choices):
        return choices[rng.integers(len(choices))]

    if is_image:
        top = add("QuaternionConvolution", add("ToQuaternion", top), num_output=2, **PRODUCT)
    if rng.random() < 0.4:
        top = top if is_image else add("QuaternionConvolution", top, num_output=2, **PRODUCT)
        top = add("Pooling", top, pool="AVE", kernel_size=2, stride=2)
    has_python = rng.random() < 0.25
    either = EITHER + [("Python", {"python_param": PYTHON})] * 3 * has_python
    for _ in range(rng.integers(1, 6)):
        if rng.random() < 0.4:
            forks.append(top)
        for kind, options in pick(FUSIBLE) if rng.random() < 0.4 else [pick(OUT_OF_PLACE + either)]:
            in_place = (kind, options) in either and top not in forks and rng.random() < 0.6
            top = add(kind, top, in_place=bool(in_place), **options)
        if forks and forks[-1] is not top and rng.random() < 0.6:
            top = add("Eltwise", top, pick(forks), in_place=top not in forks and rng.random() < 0.3)
    if rng.random() < 0.3:
        spec.side = L.Sigmoid(pick([top, *forks]))
    top = add("Pooling", top, pool="AVE", global_pooling=True)
    for kind in ("Flatten", "Dropout", "TanH"):
        if rng.random() < 0.5:
            top = add(kind, top, in_place=bool(kind != "Flatten" and rng.random() < 0.5))
    spec.y = L.QFC(top, num_output=2)
    spec.loss = L.Reduction(spec.y, operation="SUMSQ", coeff=0.1, loss_weight=1)
    param = spec.to_proto()
    param.force_backward = bool(rng.random() < 0.6)
    return param


def is_on_a_kink(graph, node):
    """Whether rounding could flip a gate or the winner of a pool, which changes a gradient."""
    if node.type.endswith("ReLU"):
        gaps = np.concatenate([graph.blobs[i].data.ravel() for i in node.bottom + node.top])
    elif node.type == "Pooling" and node.param.pooling_param.pool == caffe.params.Pooling.MAX:
        values = graph.blobs[node.bottom[0]].data
        gaps = np.diff(np.sort(values.reshape(*values.shape[:2], -1)))
    else:
        return False
    return bool(((gaps != 0) & (np.abs(gaps) < 1e-6)).any())


def attempt(action, net, room=None):
    """Returns the result, or the words of a refusal."""
    _core.limit_host_memory(-1 if room is None else room)
    try:
        return action(net)
    except caffe.Error as error:
        return str(error)
    finally:
        _core.limit_host_memory(-1)


NUMBER = st.integers(0, 1000)
SIDE = st.sampled_from(["data", "diff"])
TIMES = st.sampled_from([1, 1, 3])  # a habit changes the plan
ROOM = st.none() | st.integers(0, 30).map(lambda n: 100 * n * n)  # bytes left to allocate


class Twins(RuleBasedStateMachine):
    """Each twin is a solver's net and a second net that can share its weights."""

    @initialize(number=st.integers(0, 1 << 30), iter_size=st.sampled_from([1, 1, 2]))
    def create(self, number, iter_size):
        self.rng = np.random.default_rng(number)
        param, self.solvers, self.others = random_net(self.rng), [], []
        note([(x.name, *x.bottom, "->", *x.top) for x in param.layer])
        for mode in ("on", "off"):
            os.environ["CAFFE_PLAN"] = mode
            caffe.set_random_seed(number)
            text = f'base_lr: 0.02 lr_policy: "fixed" clip_gradients: 2 iter_size: {iter_size}'
            self.solvers.append(solver_from(str(param), text))
            self.others.append(caffe.Net("net.prototxt", caffe.TRAIN))
            give_statistics(self.solvers[-1].net)
        self.nets = [solver.net for solver in self.solvers]
        self.held, self.met_a_kink = [], False
        for literal in (self.solvers[1].net, self.others[1]):
            literal.before_forward(watch := partial(self.watch, literal.graph))
            literal.before_backward(watch)
        for _ in range(2):
            self.write_input(None)
            self.both(lambda net: net.forward())
            self.swap()

    def watch(self, graph, index):
        self.met_a_kink |= is_on_a_kink(graph, graph.nodes[index])

    def assert_same(self, ours, theirs, what, floor=2e-3):
        assert ours.shape == theirs.shape, what
        error = np.abs(ours - theirs).max(initial=0) / max(np.abs(theirs).max(initial=0), floor)
        assume(error <= 1e-3 or not self.met_a_kink)
        assert error <= 1e-3, what

    def blob(self, number):
        return list(self.nets[0].blobs)[number % len(self.nets[0].blobs)]

    def layers(self, *numbers):
        names = list(self.nets[0].layer_dict)
        return [names[i] for i in sorted(n % len(names) for n in numbers)]

    def both(self, action, room=None):
        """If the planned net runs out of memory it tries again. Either both refuse, or neither."""
        planned, literal = self.nets
        ours = attempt(action, planned, room)
        if isinstance(ours, str) and "out of memory" in ours:
            ours = attempt(action, planned)
        # With callbacks, the layers before a refusal would have run.
        unwatched = {"before_forward": [], "before_backward": []} if isinstance(ours, str) else {}
        with mock.patch.dict(vars(literal.runner), unwatched):
            theirs = attempt(action, literal)
        if isinstance(theirs, str) or isinstance(ours, str):
            assert ours == theirs
        return ours, theirs

    def compare(self, name, side, room=None):
        pair = self.both(lambda net: getattr(net.blobs[name], side), room)
        assert pair[0].shape == pair[1].shape, name
        defined = self.defined_count(name) if side == "data" else None
        self.assert_same(*(values.ravel()[:defined] for values in pair), (name, side))

    def defined_count(self, name):
        """A top that shares the data of a bottom that has since shrunk ends in leftovers."""
        net, graph = self.nets[1], self.nets[1].graph
        node = next(node for node in graph.nodes if graph.blob_names.index(name) in node.top)
        if node.type not in ("Split", "Flatten", "Reshape"):
            return net.blobs[name].count
        return min(net.blobs[name].count, self.defined_count(graph.blob_names[node.bottom[0]]))

    def run(self, action, room):
        """Python layers cannot take a pass back, so memory runs out only where there are none."""
        self.both(action, None if self.nets[0].runner.python_steps else room)

    @rule(shape=st.none() | st.tuples(st.integers(1, 3), st.sampled_from([4, 6, 8]), st.sampled_from([4, 6])))  # fmt: skip
    def write_input(self, shape):
        old = self.nets[0].blobs["x"].shape
        values = self.rng.normal(size=(shape[0], old[1], *shape[1:]) if shape else old)
        for net in self.nets:
            net.blobs["x"].reshape(*values.shape)
            net.blobs["x"].data[...] = values

    @rule(number=NUMBER, side=SIDE, items=st.sampled_from([None, None, None, 1, 3]))
    def write_blob(self, number, side, items):
        name = self.blob(number)
        shape = self.nets[0].blobs[name].shape
        if items and shape and side == "data":
            shape = (items, *shape[1:])
        values = self.rng.normal(size=shape)
        for net in self.nets:
            net.blobs[name].reshape(*shape)
            getattr(net.blobs[name], side)[...] = values

    @rule(number=NUMBER, hold=st.booleans())
    def write_weights(self, number, hold):
        name = list(self.nets[0].params)[number % len(self.nets[0].params)]
        views = [net.params[name][0].data for net in self.nets]
        for view in views:
            view *= 0.75
        self.held += [(views, self.nets[0].params[name][0])] * hold

    @rule(number=NUMBER, side=SIDE)
    def hold(self, number, side):
        name = self.blob(number)
        if side == "data" or not name.startswith("loss"):
            self.held.append(
                ([getattr(net.blobs[name], side) for net in self.nets], self.nets[0].blobs[name])
            )

    @invariant()
    def let_go_of_reshaped_blobs(self):
        self.held = [(views, blob) for views, blob in self.held if views[0].shape == blob.shape]

    @rule(write=st.booleans())
    def use_held_view(self, write):
        if not self.held:
            return
        views, _ = self.held.pop(0)
        self.assert_same(*views, "a held view")
        for view in views * write:
            view *= 0.5

    @rule(room=ROOM)
    def forward(self, room):
        self.run(lambda net: net.runner.forward(), room)

    @rule(a=NUMBER, b=NUMBER)
    def forward_range(self, a, b):
        start, end = self.layers(a, b)
        self.both(lambda net: net.forward(start=start, end=end))

    @rule()
    def backward(self):
        self.both(lambda net: net.backward())

    @rule(a=NUMBER, b=NUMBER)
    def backward_range(self, a, b):
        end, start = self.layers(a, b)
        self.both(lambda net: net.backward(start=start, end=end))

    @rule(
        a=NUMBER, number=NUMBER, side=SIDE, times=TIMES, whole=st.booleans(), learns=st.booleans()
    )
    def saliency(self, a, number, side, times, whole, learns):
        (layer,) = self.layers(a)
        for _ in range(times):
            self.both(lambda net: net.forward(end=None if whole else layer))
            top = self.nets[0].top_names[layer][0]
            values = self.rng.normal(size=self.nets[0].blobs[top].shape)
            for net in self.nets:
                net.blobs[top].diff[...] = values
            self.both(lambda net: net.backward(start=layer, param_diffs=learns))
            self.compare(self.blob(number), side)

    @rule(count=st.integers(1, 3))
    def step(self, count):
        for solver in self.solvers:
            solver.step(count)

    @rule()
    def evaluate(self):
        ours, theirs = self.both(lambda net: Tally().add_passes(net.runner, 2).means())
        self.assert_same(ours["loss"], theirs["loss"], "loss")

    @rule()
    def reshape(self):
        self.both(lambda net: net.reshape())

    @rule()
    def share(self):
        for other, solver in zip(self.others, self.solvers, strict=True):
            other.share_with(solver.net)

    @rule()
    def swap(self):
        is_first = self.nets[0] is self.solvers[0].net
        self.nets = self.others if is_first else [solver.net for solver in self.solvers]

    @rule(number=NUMBER, side=SIDE, room=ROOM)
    def look(self, number, side, room):
        self.compare(self.blob(number), side, room)

    @rule(room=ROOM)
    def look_at_everything(self, room):
        for name in self.nets[0].blobs:
            for side in ("data", "diff"):
                self.compare(name, side, room)
        # A bias before a batch norm has no gradient but the rounding of the others.
        every = [blob for blobs in self.nets[1].params.values() for blob in blobs]
        floor = max(2e-3, *(np.abs(blob.diff).max() / 100 for blob in every))
        for name, blobs in self.nets[0].params.items():
            for ours, theirs in zip(blobs, self.nets[1].params[name], strict=True):
                self.assert_same(ours.data, theirs.data, name)
                self.assert_same(ours.diff, theirs.diff, name, floor)

    def teardown(self):
        if hasattr(self, "held") and not os.environ.get("EMULATE_GPU"):
            self.look_at_everything(None)


def test_any_sequence_of_calls(device, monkeypatch):
    """STATE_MACHINE=RUNS,SEED tries more."""
    monkeypatch.setenv("CAFFE_PLAN", "on")
    log.setLevel("ERROR")
    usual = "300,0" if device == "cpu" else "2,0"
    runs, number = map(int, os.environ.get("STATE_MACHINE", usual).split(","))
    chosen = settings(
        max_examples=runs,
        stateful_step_count=25 if device == "cpu" else 8,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if device == "cpu" else [Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(number)(Twins), settings=chosen)
