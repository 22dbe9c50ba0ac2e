"""Arrays, .npz and .npy files as sources."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe import layers as L
from support import GAUSSIAN, assert_close, write


def reading(source, tops=("data", "label"), phase=caffe.TEST, batch=4, **settings):
    layer = L.Data(source=source, batch_size=batch, ntop=len(tops), **settings)
    spec = caffe.NetSpec()
    for name, top in zip(tops, layer if len(tops) > 1 else [layer], strict=True):
        spec[name] = top
    return caffe.Net(spec, phase)


SHAPES = [(), (5,), (2, 9), (2, 4, 5), (2, 3, 4, 5)]


@pytest.mark.parametrize("first", SHAPES)
def test_arrays_of_any_rank_come_out_as_they_went_in(device, plan, rng, first):
    stored = [rng.normal(size=(7, *shape)).astype("f4") for shape in (first, *SHAPES)]
    np.savez("a.npz", **dict(zip("abcdef", stored, strict=True)))
    net = reading("a.npz", "abcdef")
    for rows in ([0, 1, 2, 3], [4, 5, 6, 0]):
        out = net.forward()
        for name, array in zip("abcdef", stored, strict=True):
            assert out[name].shape == array[rows].shape and (out[name] == array[rows]).all()


@pytest.mark.parametrize("shape", [(2, 9), (2, 6, 5), (2, 3, 4, 5)])
def test_the_mean_is_by_channel_in_any_layout(device, rng, shape):
    np.savez("a.npz", x=(x := rng.normal(size=(4, *shape))), y=(y := rng.normal(size=(4, *shape))))
    spec = caffe.NetSpec()
    transform = {"mean_value": [1, 2], "std_value": [2, 4]}
    spec.x, spec.y = L.Data(source="a.npz", batch_size=4, transform_param=transform, ntop=2)
    for name in "xy":
        spec[f"{name}2"] = L.Convolution(spec[name], num_output=2, kernel_size=[1] * (len(shape) - 1), weight_filler=GAUSSIAN)  # fmt: skip
        spec[f"{name}3"] = L.ReLU(spec[f"{name}2"], negative_slope=1)
    net = caffe.Net(spec)
    out = net.forward()
    for name, values in (("x", ((x.T - [[1], [2]]) / [[2], [4]]).T), ("y", y)):
        weights = net.params[f"{name}2"][0].data.reshape(2, 2)
        assert_close(out[f"{name}3"], np.einsum("oc,nc...->no...", weights, values), 1e-5)


@pytest.mark.parametrize(
    "names",
    [
        ("x", "y"), ("X", "Y"), ("images", "labels"), ("data", "label"), ("arr_0", "arr_1"),
        ("x_test", "y_test"), ("X_val", "y_val"), ("test_images", "test_labels"),
    ],
)  # fmt: skip
def test_usual_names_are_found_in_any_order(names):
    np.savez("a.npz", **{names[1]: np.arange(4), names[0]: np.ones((4, 2))})
    assert reading("a.npz").forward()["label"].tolist() == [0, 1, 2, 3]


def test_a_vector_has_a_mean_for_each_feature(device):
    np.save("x.npy", np.ones((4, 3)))
    net = reading("x.npy", ["x"], transform_param={"mean_value": [1, 2, 3], "std_value": [1, 2, 8]})
    assert (net.forward()["x"] == [0, -0.5, -0.25]).all()


def test_each_phase_reads_its_part_and_names_are_numbered_alike():
    np.savez("a.npz", x_train=np.zeros((3, 2)), y_train=["cat", "ant", "dog"], x_test=np.ones((1, 2)), y_test=["dog"])  # fmt: skip
    training = reading("a.npz", phase=caffe.TRAIN, batch=3, shuffle=False).forward()
    assert training["label"].tolist() == [1, 0, 2] and not training["data"].any()
    assert reading("a.npz", batch=1).forward()["label"].tolist() == [2]


@pytest.mark.parametrize(
    ("shape", "kind", "blob"),
    [
        ((4, 9, 8, 3), "u1", (4, 3, 9, 8)), ((4, 9, 8, 1), "f8", (4, 1, 9, 8)),
        ((4, 9, 8), "u1", (4, 1, 9, 8)), ((4, 9, 8), "f4", (4, 9, 8)), ((4, 4, 50), "u1", (4, 4, 50)),
        ((4, 9, 1, 1), "f4", (4, 9, 1, 1)), ((4, 3, 8, 3), "i8", (4, 3, 8, 3)),
    ],
)  # fmt: skip
def test_pictures_get_their_channels_first(rng, shape, kind, blob):
    np.save("x.npy", x := np.asfortranarray(rng.integers(9, size=shape).astype(kind)))
    np.save("y.npy", np.arange(4) > 1)
    out = reading("x.npy, y.npy").forward()
    expected = np.moveaxis(x, -1, 1) if len(shape) == 4 and shape != blob else x.reshape(blob)
    assert out["data"].shape == blob and (out["data"] == expected).all()
    np.savez("a.npz", q=x)
    assert reading("a.npz", ["data"], array="q").forward()["data"].shape == shape


def test_targets_are_cropped_and_mirrored_with_their_images(device, plan, rng):
    x = rng.normal(size=(6, 2, 9, 11)).astype("f4")
    np.savez("a.npz", a=x, mask=x[:, 1], clean=2 * x, vector=x[:, :, 0, 0])
    transform = {"crop_size": 7, "mirror": True, "pad": 2}
    out = reading("a.npz", ["a", "mask", "clean", "vector"], caffe.TRAIN, 6, transform_param=transform, shuffle=False).forward()  # fmt: skip
    assert out["a"].shape == (6, 2, 7, 7) and (out["vector"] == x[:, :, 0, 0]).all()
    assert (out["mask"] == out["a"][:, 1]).all() and (out["clean"] == 2 * out["a"]).all()


def test_training_shuffles_rows_together():
    np.savez("a.npz", x=np.arange(40.0)[:, None], y=np.arange(40))
    out = reading("a.npz", phase=caffe.TRAIN, batch=40).forward()
    assert (out["data"][:, 0] == out["label"]).all() and (np.diff(out["label"]) < 0).any()


def test_two_layers_that_would_shuffle_apart_are_refused():
    spec = caffe.NetSpec()
    for name in "xy":
        np.save(name, np.ones((8, 2)))
        spec[name] = L.Data(source=f"{name}.npy", batch_size=4, shuffle=True)
    with pytest.raises(caffe.Error, match="Give one Data layer all the arrays"):
        caffe.get_solver(spec, base_lr=0.1)


def test_a_source_is_also_sought_beside_its_prototxt():
    Path("far").mkdir()
    np.save("far/x.npy", np.full((2, 3), 7))
    net = write("far/net.prototxt", caffe.to_proto(L.Data(source="x.npy", batch_size=2)))
    assert caffe.Net(net).forward()["Data1"].sum() == 42


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.ones((4, 2)), "y": np.ones(3)}, "x has 4, y has 3"),
        (
            {"x": np.array([[1], [np.nan]]), "y": np.ones(2)},
            "x: its item 1 has a value that is not",
        ),
        ({"x": np.array([[1e300]]), "y": np.ones(1)}, "not a finite float32"),
        ({"x": np.ones((2, 2), complex), "y": np.ones(2)}, "complex128, not real"),
        ({"x": np.array([{}, {}]), "y": np.ones(2)}, "never unpickled"),
        ({"x": np.ones((0, 2)), "y": np.ones(0)}, "It needs items"),
        ({"a": np.ones(2), "b": np.ones(2)}, "has the arrays a, b, but needs data and label"),
        ({"x_train": np.ones(2), "y_train": np.ones(2)}, "no test part"),
    ],
)
def test_bad_arrays_are_named(arrays, cause):
    np.savez("a.npz", **arrays)
    with pytest.raises(caffe.Error, match=cause):
        reading("a.npz")


def test_bad_files_are_named():
    np.savez("a.npz", x=np.ones((99, 99)), y=np.ones(99))
    Path("cut.npz").write_bytes(Path("a.npz").read_bytes()[:5000])
    np.save("x.npy", np.ones(4))
    for source, cause in (("cut.npz", "cut short"), (write("t.npy", "1,2"), "not a NumPy file"), ("no.npz", "cannot read"), ("x.npy", "2 tops, but each record has only 1")):  # fmt: skip
        with pytest.raises(caffe.Error, match=cause):
            reading(source)


def test_a_spec_takes_the_arrays_themselves():
    net = reading((np.eye(4), [3, 2, 1, 0]))
    assert (net.forward()["data"] == np.eye(4)).all() and net.blobs["label"].data[0] == 3
