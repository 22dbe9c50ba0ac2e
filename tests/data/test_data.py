"""Data sources, transforms and the named sets."""

import gzip
import hashlib
import http.server
import io
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe.cli import main
from caffe.data import catalogue, named, sources
from caffe.proto.files import write_binary
from support import assert_close, net_from


def write_database(images, path="db", key="%08d"):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(path, map_size=1 << 28) as database, database.begin(write=True) as transaction:
        for index, image in enumerate(images):
            transaction.put(
                (key % index).encode(), caffe.io.array_to_datum(image, index).SerializeToString()
            )
    return path


def reader(source, batch, phase=caffe.TRAIN, shuffle=False, **transform):
    spec = caffe.NetSpec()
    spec.data, spec.label = L.Data(
        source=source, batch_size=batch, shuffle=shuffle, transform_param=transform, ntop=2
    )
    return net_from(spec, phase)


def batches(net, count):
    outputs = [{name: v.copy() for name, v in net.forward().items()} for _ in range(count)]
    return (np.concatenate([out[name] for out in outputs]) for name in ("data", "label"))


@pytest.fixture
def images(rng):
    return rng.integers(1, 256, (7, 3, 6, 5), np.uint8)


@pytest.fixture(params=["resident", "streamed"])
def residence(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(sources, "MOST_RESIDENT_BYTES", 0)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_records_come_in_order_and_wrap(dtype, images, residence, device):
    data, labels = batches(reader(write_database(images.astype(dtype)), 3), 5)
    assert labels.tolist() == [i % 7 for i in range(15)]
    np.testing.assert_array_equal(data, images[labels.astype(int)])


def test_streaming_crosses_windows(rng, device, monkeypatch):
    source, runs = write_database(rng.integers(0, 256, (9, 3, 20, 17), np.uint8)), []
    for limit in (0, 1 << 30):
        monkeypatch.setattr(sources, "MOST_RESIDENT_BYTES", limit)
        caffe.set_random_seed(1)
        runs.append(list(batches(reader(source, 4, shuffle=True, crop_size=8), 14)))
    for streamed, resident in zip(*runs, strict=True):
        np.testing.assert_array_equal(streamed, resident)


def test_each_epoch_is_a_new_permutation(images, residence, device):
    data, labels = batches(reader(write_database(images), 5, shuffle=True), 70)
    epochs = labels.astype(int).reshape(50, 7)
    assert (np.sort(epochs) == np.arange(7)).all()
    assert len(np.unique(epochs, axis=0)) > 45
    np.testing.assert_array_equal(data, images[epochs.ravel()])


def test_sample_is_shuffled_whole(device):
    stored, stored_labels = named.load("mnist-sample", "test")
    data, labels = batches(reader("dataset:mnist-sample/test", 500, shuffle=True), 4)
    position = {image.tobytes(): i for i, image in enumerate(stored)}
    order = np.array([position[image.astype(np.uint8).tobytes()] for image in data])
    assert sorted(order) == list(range(2000))
    assert (labels == stored_labels[order]).all()
    assert abs(np.corrcoef(order, np.arange(2000))[0, 1]) < 0.1


def test_mean_scale_and_centre_crop(images, device, rng):
    source, mean = write_database(images), rng.normal(size=(1, 3, 6, 5))
    write_binary("mean.binaryproto", caffe.io.array_to_blobproto(mean))
    for settings, subtracted in (
        ({"mean_file": "mean.binaryproto"}, mean),
        ({"mean_value": [1, 2, 3]}, np.reshape([1, 2, 3], (3, 1, 1))),
        ({"mean_value": 9}, 9.0),
    ):
        data, _ = batches(reader(source, 7, caffe.TEST, scale=0.5, crop_size=3, **settings), 1)
        assert_close(data, ((images - subtracted) * 0.5)[..., 1:4, 1:4])


def test_padded_crops_and_mirrors_are_all_drawn(device):
    image = named.load("mnist-sample", "test")[0][0]
    padded = np.pad(image[0] - 0.5, 1)
    crops = [
        padded[y : y + 28, x : x + 28][:, ::flip]
        for y in range(3)
        for x in range(3)
        for flip in (1, -1)
    ]
    net = reader("dataset:mnist-sample/test", 2000, pad=1, mirror=True, mean_value=0.5)
    drawn = [net.forward()["data"][0, 0].astype(float).tobytes() for _ in range(200)]
    assert set(drawn) == {crop.tobytes() for crop in crops}


@pytest.mark.parametrize(("key", "red"), [("%08d_photo.jpg", 2), ("%05d", 0), ("mine%d", None)])
def test_red_goes_to_i_whatever_wrote_the_database(key, red, rng, device):
    images = rng.integers(0, 256, (2, 3, 32, 32), np.uint8)
    spec = caffe.NetSpec()
    spec.q = L.ToQuaternion(L.Data(source=write_database(images, key=key), batch_size=2))
    if red is None:
        with pytest.raises(caffe.Error, match="channel_order"):
            net_from(spec)
    else:
        np.testing.assert_array_equal(net_from(spec).forward()["q"][:, 1], images[:, red])


def test_damaged_databases_are_named(images):
    with pytest.raises(caffe.Error, match=r'mixed, record "00000001" is \(3, 2, 5\)'):
        reader(write_database([images[0], images[1, :, :2]], "mixed"), 2)
    file = Path(write_database(np.tile(images, (1, 1, 30, 30)), "short"), "data.mdb")
    file.write_bytes(file.read_bytes()[:20000])
    with pytest.raises(caffe.Error, match="short is cut short"):
        reader("short", 1)


def checksums(files):
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


@pytest.fixture
def tiny_sets(monkeypatch, rng):
    """Small sets in the official formats, published under ./site, and their test images."""
    digits = rng.integers(0, 256, (3, 1, 28, 28), np.uint8)
    colour = rng.integers(0, 256, (3, 3, 32, 32), np.uint8)
    idx = {f"{s}-images-idx3-ubyte": bytes(16) + digits.tobytes() for s in ("train", "t10k")}
    idx |= {f"{s}-labels-idx1-ubyte": bytes(8) + bytes([4, 5, 6]) for s in ("train", "t10k")}
    records = b"".join(bytes([4 + i]) + image.tobytes() for i, image in enumerate(colour))
    binary = {"data_batch_1.bin": records, "test_batch.bin": records}
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        for name, content in binary.items():
            (member := tarfile.TarInfo(f"batches/{name}")).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    for name, images, files, published in (
        ("mnist", digits, idx, {f"{n}.gz": gzip.compress(c) for n, c in idx.items()}),
        ("cifar10", colour, binary, {"cifar.tar.gz": archive.getvalue()}),
    ):
        Path("site", name).mkdir(parents=True)
        for file, content in published.items():
            Path("site", name, file).write_bytes(content)
        sizes = {"train": 3, "test": 3}
        entry = catalogue.DataSet(
            name, images.shape[1:], sizes, (), "", checksums(published), checksums(files)
        )
        monkeypatch.setitem(catalogue.DATA_SETS, name, entry)
    return {"mnist": digits, "cifar10": colour}


@pytest.fixture
def mirror(monkeypatch):
    pytest.importorskip("pooch")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("CAFFE_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}/site")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_a_set_is_downloaded_on_first_use_or_if_damaged(name, tiny_sets, mirror):
    data, labels = batches(reader(f"dataset:{name}/test", 3), 1)
    np.testing.assert_array_equal(data, tiny_sets[name])
    assert labels.tolist() == [4, 5, 6]
    (named.folder_of(name) / "test.npz").write_bytes(b"PK")
    np.testing.assert_array_equal(named.load(name, "test")[0], tiny_sets[name])


def test_a_bad_download_stores_nothing(tiny_sets, mirror, capsys):
    Path("site/cifar10/cifar.tar.gz").write_bytes(b"a login page")
    Path("site/mnist/t10k-labels-idx1-ubyte.gz").unlink()
    for name, cause in (("cifar10", "checksum is wrong"), ("mnist", "404")):
        assert main(["data", name]) == 1
        assert cause in capsys.readouterr().err.splitlines()[-1]
        assert not named.folder_of(name).exists()


def test_import_takes_files_gzipped_or_not(tiny_sets, capsys):
    packed = Path("site/mnist/t10k-images-idx3-ubyte.gz")
    unpacked = packed.with_name("t10k-images.idx3-ubyte")
    unpacked.write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert main(["data", "mnist", "--from", "site"]) == 0
    np.testing.assert_array_equal(named.load("mnist", "test")[0], tiny_sets["mnist"])
    unpacked.write_bytes(b"other")
    assert main(["data", "mnist", "--from", "site"]) == 1
    assert f"{unpacked} is damaged" in capsys.readouterr().err


def test_export_to_lmdb(tiny_sets, capsys):
    pytest.importorskip("lmdb")
    command = ["data", "cifar10", "--from", "site/cifar10", "--lmdb", "out"]
    assert main(command) == 0
    np.testing.assert_array_equal(next(batches(reader("out/test", 3), 1)), tiny_sets["cifar10"])
    assert main(command) == 1
    assert "already exists" in capsys.readouterr().err
