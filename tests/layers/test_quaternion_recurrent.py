"""QuaternionRNN, QuaternionLSTM and QuaternionGRU against their definitions."""

import numpy as np
import pytest

import caffe
from sequence_reference import assert_follows, left_matrix, net_of, randomise, recurrent
from support import assert_close, assert_ran

KINDS = ["LSTM", "GRU", "TANH", "RELU"]


def open_net(kind, arrays, tops=1, **settings):
    if kind in ("TANH", "RELU"):
        kind, settings["activation"] = "RNN", kind
    return net_of(f"Quaternion{kind}", arrays, tops, **settings)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_any_settings_through_reshapes(kind, seed, tolerance, plan):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    both, time_first, has_states, has_lengths, bias, last = (
        bool((0b111111, 0, 0b010101, 0b101010, 0b001101, 0b110011)[seed] >> bit & 1)
        for bit in range(6)
    )
    inputs, outputs = map(int, rng.integers(1, 8, 2))
    states, directions = 1 + (kind == "LSTM"), 1 + both
    order = (1, 0, 2) if time_first else (0, 1, 2)
    fixed = [1 + states * has_states]

    def draw(items, steps):
        arrays = [rng.normal(size=(items, steps, 4 * inputs)).transpose(order)]
        arrays += list(rng.normal(size=(states * has_states, directions, items, 4 * outputs)))
        return arrays + [np.resize([steps, 0, 1, steps - 1], items)] * has_lengths

    def define(arrays, blobs):
        lengths = arrays[-1] if has_lengths else None
        y, *final = recurrent(
            kind, arrays[0].transpose(order), blobs, arrays[1 : fixed[0]], lengths
        )
        return [np.hstack(final[0]) if last else y.transpose(order), *final]

    net = open_net(
        kind,
        first := draw(7, 4),
        1 + states * (seed != 1),
        fixed=fixed,
        num_output=outputs,
        bidirectional=both,
        time_first=time_first,
        bias_term=bias,
        output="LAST_STEP" if last else "EVERY_STEP",
    )
    randomise(net, rng)
    for arrays in (first, draw(1, 1), draw(2, 6)):
        assert_follows(net, arrays, define, rng, tolerance, fixed)


@pytest.mark.parametrize(("kind", "items", "steps", "inputs", "outputs", "threads"), [
    ("LSTM", 1, 2, 32, 32, 2), ("GRU", 53, 2, 35, 41, 1), ("TANH", 7, 3, 57, 33, 5),
])  # fmt: skip
def test_wide_layers(kind, items, steps, inputs, outputs, threads, tolerance, rng):
    caffe.set_num_threads(threads)
    arrays = [rng.normal(size=(items, steps, 4 * inputs))]
    randomise(net := open_net(kind, arrays, num_output=outputs, bidirectional=True), rng)
    assert_follows(net, arrays, lambda x, blobs: recurrent(kind, x[0], blobs), rng, tolerance)
    if not net.runner.core.backend.name.startswith("baseline"):
        assert_ran(net, cpu=["PlaneProductJob", "PlaneGradientJob"], gpu=["Correlation"])


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_it_is_pytorchs_layer_with_expanded_weights(kind, rng):
    torch = pytest.importorskip("torch")
    x, lengths = rng.normal(size=(3, 5, 8)).astype("f"), [2, 5, 4]
    settings = {"fixed": [1], "num_output": 3, "bidirectional": True}
    randomise(net := net_of(f"Quaternion{kind}", [x, lengths], 2, **settings), rng)
    blobs = [blob.data for blob in net.params["layer"]] + [np.zeros(net.params["layer"][2].shape)]
    peer = getattr(torch.nn, kind)(8, 12, batch_first=True, bidirectional=True)
    peer.load_state_dict(
        {
            f"{name}_l0{suffix}": torch.tensor(left_matrix(blob[d]) if blob.ndim > 2 else blob[d])
            for name, blob in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), blobs)  # noqa: B905
            for d, suffix in enumerate(("", "_reverse"))
        }
    )
    packing = torch.nn.utils.rnn
    y, final = peer(packing.pack_padded_sequence(torch.tensor(x), lengths, True, False))
    ours = net.forward(x0=x, x1=np.array(lengths))
    assert_close(ours["y0"], packing.pad_packed_sequence(y, True)[0].detach().numpy())
    assert_close(ours["y1"], (final[0] if kind == "LSTM" else final).detach().numpy())


def test_a_state_may_come_by_item_as_last_step_gives_it(device, rng):
    arrays = [rng.normal(size=(3, 2, 4)), rng.normal(size=(3, 16))]
    randomise(net := open_net("GRU", arrays, num_output=2, bidirectional=True), rng)

    def define(arrays, blobs):
        return recurrent("GRU", arrays[0], blobs, [np.split(arrays[1], 2, 1)])

    assert_follows(net, arrays, define, rng)


@pytest.mark.parametrize("kind", KINDS)
def test_saturates_and_passes_nan_on(kind, rng):
    x = rng.normal(size=(3, 2, 8)) * 1e4
    x[1, 0, 0], x[2, 0, 0] = np.nan, -np.nan
    y = open_net(kind, [x], num_output=2).forward(x0=x)["y0"]
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1:]).all()


@pytest.mark.parametrize("length", [-1, 1.5, 4, np.nan])
def test_a_length_must_fit(length, device):
    net = open_net("LSTM", [np.ones((2, 3, 4)), [0, 0]], fixed=[1], num_output=1)
    with pytest.raises(caffe.Error, match=r'"layer": length .* is out of range'):
        net.forward(x0=np.ones((2, 3, 4)), x1=np.array([3, length]))


@pytest.mark.parametrize(("shapes", "settings", "message"), [
    ([(2, 8)], {}, r"must be \(items, steps, channels\)"),
    ([(2, 3, 6)], {}, "has 6 channels"),
    ([(2, 3, 4), (3,)], {}, "2 sequences, but their lengths have shape"),
    ([(2, 3, 4), (1, 2, 4)], {}, "both initial states or neither"),
    ([(2, 3, 4), (2, 2, 4), (2, 2, 4)], {}, "an initial state must have shape"),
    ([(2, 3, 4)], {"activation": "RELU"}, "activation is for QuaternionRNN"),
    ([(2, 3, 4)], {"num_output": 0}, "num_output is missing"),
])  # fmt: skip
def test_refuses(shapes, settings, message):
    with pytest.raises(caffe.Error, match=message):
        open_net("LSTM", list(map(np.ones, shapes)), **{"num_output": 1} | settings)
