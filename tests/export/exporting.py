"""Builds nets of one layer, and runs nets beside their exports."""

import numpy as np
import pytest

import caffe
import caffe.export
import cases
from support import assert_close, net_from

onnxruntime = pytest.importorskip("onnxruntime")


def input_layers(**shapes):
    return "".join(
        f'layer {{ name: "{n}" type: "Input" top: "{n}" input_param {{ shape {{ dim: {list(shape)} }} }} }}\n'
        for n, shape in shapes.items()
    )


def layer(kind, bottoms, tops, settings="", name=None):
    ends = [f'bottom: "{n}"' for n in bottoms.split()] + [f'top: "{n}"' for n in tops.split()]
    return f'layer {{ name: "{name or tops.split()[0]}" type: "{kind}" {" ".join(ends)} {settings} }}\n'


def draw(bottoms, rng):
    return {
        f"x{i}": np.array(b, float)
        if isinstance(b, list)
        else rng.uniform(*((1, 2) if isinstance(b, cases.Positive) else (-2, 2)), b)
        for i, b in enumerate(bottoms)
    }


def net_of(case, rng):
    """The case's layer with random weights, and values for its bottoms."""
    arrays, tops = draw(case.bottoms, rng), " ".join(f"y{i}" for i in range(case.tops))
    text = input_layers(**{name: x.shape for name, x in arrays.items()})
    net = net_from(
        text + layer(case.type, " ".join(arrays), tops, case.settings, "layer"), caffe.TEST
    )
    learns = next(node for node in net.graph.nodes if node.name == "layer").learns
    for blob, is_learned in zip(net.params.get("layer", []), learns, strict=True):
        blob.data.flat = rng.uniform(-1 if is_learned else 0.5, 1, blob.count)
    if (
        case.type == "QuaternionBatchNorm"
        and (covariances := net.params["layer"][3].data).ndim == 2
    ):
        covariances[:, [0, 4, 7, 9]] += 3
    return net, arrays


def run(net, arrays):
    for name, values in arrays.items():
        net.blobs[name].reshape(*values.shape)
    return net.forward(**arrays)


def run_session(session, arrays):
    results = session.run(
        None, {name: values.astype(np.float32) for name, values in arrays.items()}
    )
    return dict(zip((output.name for output in session.get_outputs()), results, strict=True))


def exported(net, **options):
    net.save("net.caffemodel")
    caffe.export.export("net.prototxt", "net.caffemodel", "onnx", "out", overwrite=True, **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession("out.onnx", settings)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert_close(actual[name], values)


def assert_agrees(session, net, arrays):
    """Also with the shapes that the file declares."""
    actual = run_session(session, arrays)
    assert_same(actual, run(net, arrays))
    sizes = {}
    for blob in (*session.get_inputs(), *session.get_outputs()):
        for declared, size in zip(blob.shape, (actual | arrays)[blob.name].shape, strict=True):
            assert size == (
                sizes.setdefault(declared, size) if isinstance(declared, str) else declared
            )
