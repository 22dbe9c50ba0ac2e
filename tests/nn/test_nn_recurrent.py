"""QuaternionLSTM and QuaternionGRU against torch.nn's, given the expanded weights."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch.nn.utils.rnn import pack_padded_sequence  # noqa: E402

import caffe  # noqa: E402
from caffe import nn  # noqa: E402
from expanding import close, randomised  # noqa: E402
from peers.recurrent import expanded  # noqa: E402


def flat(results):
    y, states = results
    y = y if isinstance(y, torch.Tensor) else torch.nn.utils.rnn.pad_packed_sequence(y)[0]
    return [y, *(states if isinstance(states, tuple) else [states])]


@pytest.mark.parametrize("kind", [nn.QuaternionLSTM, nn.QuaternionGRU])
@pytest.mark.parametrize(("settings", "shape", "lengths", "has_states"), [
    ({}, (5, 3), None, False),
    ({"bias": False, "batch_first": True}, (5, 3), None, True),
    ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (4,), None, True),
    ({"num_layers": 2, "bidirectional": True}, (5, 3), [2, 5, 1], True),
    ({"batch_first": True}, (3, 5), [5, 3, 3], False),
])  # fmt: skip
def test_outputs_states_and_gradients(kind, settings, shape, lengths, has_states):
    torch.manual_seed(0)
    layer, x = randomised(kind(8, 12, **settings)), torch.randn(*shape, 8)
    given = [x, *map(torch.randn_like, flat(layer(x))[1:] * has_states)]
    twin, results = copy.deepcopy(layer).double(), []
    for module, apply in ((layer, layer), (twin, lambda *each: expanded(twin, *each))):
        x, *states = own = [each.to(module.ih_l0.r_weight.dtype).requires_grad_() for each in given]
        if lengths:
            x = pack_padded_sequence(x, lengths, layer.batch_first, lengths[0] == max(lengths))
        outputs = flat(apply(x, tuple(states) if states[1:] else states[0] if states else None))
        loss = sum(y.flatten().cumsum(0).div(20).sin().sum() for y in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, [*own, *module.parameters()])])
    for ours, theirs in zip(*results, strict=True):
        close(ours, theirs)


def test_dropout_acts_between_layers_in_training():
    layer, x = nn.QuaternionGRU(4, 8, 2, dropout=0.5), torch.randn(6, 2, 4)
    (first, states), (second, again) = layer(x), layer(x)
    assert torch.equal(states[0], again[0]) and not torch.equal(first, second) and first.all()
    close(layer.eval()(x)[0], expanded(layer, x)[0])


def test_states_of_the_wrong_shape_are_named():
    with pytest.raises(caffe.Error, match=r"\(h, c\), each of shape \(1, 2, 8\)"):
        nn.QuaternionLSTM(4, 8)(torch.ones(6, 2, 4), torch.ones(1, 2, 8))
