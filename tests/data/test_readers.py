"""Databases and images as they really are: live, damaged, deep or transparent."""

import io
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image

import caffe
from caffe import layers as L
from caffe.cli import main
from caffe.data import folders, hdf5_rows
from caffe.data.lmdb_file import LmdbFile
from caffe.data.splits import Origin, Splits
from support import assert_close, net_from, write


def put(environment, entries):
    with environment.begin(write=True) as transaction:
        transaction.cursor().putmulti(list(entries.items()))


@pytest.mark.parametrize("version", [0, 1])
def test_an_lmdb_reads_as_its_own_library_does_while_that_writes_it(version, rng):
    lmdb = pytest.importorskip("lmdb")

    def entries(start, count):
        sizes = rng.choice([0, 1, 300, 2000, 2100, 9000], count)
        return {b"%06d" % i + rng.bytes(i % 90): rng.bytes(n) for i, n in enumerate(sizes, start)}

    with lmdb.open("db", map_size=1 << 26, lib_version=version) as environment:
        put(environment, first := entries(0, 3000))
        file = LmdbFile(Path("db"))
        assert environment.stat()["depth"] > 2
        for turn in range(8):
            picks = rng.integers(3000, size=200).tolist()
            assert file.values(picks) == [list(first.values())[i] for i in picks]
            assert file.key(picks[0]) == list(first)[picks[0]]
            put(environment, entries(3000 + 9 * turn, 9) | dict(list(first.items())[turn::50]))
        assert file.count == 3000
        for _ in range(2):
            with environment.begin(write=True) as transaction:
                transaction.drop(environment.open_db(txn=transaction), delete=False)
                transaction.put(b"k", b"v")
        with pytest.raises(caffe.Error, match="have been removed"):
            file.values([0])


def test_a_damaged_lmdb_is_refused_or_read(rng):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open("db") as environment:
        put(environment, {b"%d" % i: bytes(i * 37 % 3000) for i in range(60)})
    whole, refused = np.fromfile("db/data.mdb", np.uint8), 0
    for _ in range(300):
        damaged = whole.copy()
        pages = damaged[: len(whole) // 4096 * 4096].reshape(-1, 4096)
        pages[rng.integers(len(pages), size=9), rng.integers(-99, 160, 9)] = rng.integers(256, size=9)  # fmt: skip
        damaged.tofile("db/data.mdb")
        try:
            file = LmdbFile(Path("db"))
            assert len(file.values(range(file.count))) == file.count
        except caffe.Error:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize("room", [0, 1 << 30])
def test_a_shuffled_epoch_unpacks_a_compressed_file_once(room, monkeypatch):
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("x", data=np.arange(100.0)[:, None], chunks=(7, 1), compression="gzip")
    unpacked, calls = hdf5_rows._unpacked, []
    monkeypatch.setattr(hdf5_rows, "_MOST_UNPACKED_BYTES", room)
    monkeypatch.setattr(hdf5_rows, "_unpacked", lambda x: calls.append(1) or unpacked(x))
    rows = hdf5_rows.Hdf5Rows(write("list", "d.h5"), ["x"], True)
    epoch = np.concatenate([rows.read(1, first, 10)[0] for first in range(0, 100, 10)]).ravel()
    assert sorted(epoch) == list(range(100)) != list(epoch) and len(calls) == 1


def first_batch(layer, phase=caffe.TEST, **settings):
    spec = caffe.NetSpec()
    spec.x, spec.label = getattr(L, layer)(batch_size=2, ntop=2, **settings)
    return net_from(spec, phase).forward()["x"]


def converted(*flags):
    pytest.importorskip("lmdb")
    assert main(["convert_imageset", *flags, "", "list", "db"]) == 0
    return first_batch("Data", source="db")


READERS = {
    "folder": lambda: first_batch("Data", source="set/train"),
    "resized": lambda: first_batch("Data", source="set/train", transform_param={"crop_size": 2, "resize_shorter_side": 2}),
    "streamed": lambda: first_batch("Data", caffe.TRAIN, source="set/train", shuffle=False, transform_param={"crop_size": 2, "resize_shorter_side": 2}),
    "list": lambda: first_batch("ImageData", source="list"),
    "grey list": lambda: first_batch("ImageData", source="list", is_color=False),
    "raw": converted,
    "encoded": lambda: converted("--encoded"),
    "study": lambda: Splits(Origin("set")).splits["train"][0],
    "io": lambda: 255 * np.array([caffe.io.load_image(io.BytesIO(Path(f"set/train/a/{i}.png").read_bytes())).transpose(2, 0, 1) for i in "01"]),
}  # fmt: skip


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("stored", "expected"), [
    (np.uint16([[100, 200], [1000, 40000]]), np.divide([[100, 200], [1000, 40000]], 257)),
    (np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255]], [[0, 0, 0, 55], [9, 9, 9, 255]]]), [[255, 0], [200, 9]]),
])  # fmt: skip
def test_every_reader_keeps_depth_and_transparency(reader, stored, expected):
    for part in ("train", "test"):
        Path(f"set/{part}/a").mkdir(parents=True)
        cv2.imwrite(f"set/{part}/a/0.png", np.full((2, 2), 7, np.uint8))
        cv2.imwrite(f"set/{part}/a/1.png", stored)
    write("list", "set/train/a/0.png 0\nset/train/a/1.png 0")
    images = READERS[reader]()
    assert_close(images[:, -1], [np.full((2, 2), 7), expected], 1e-6)


@pytest.mark.parametrize(("training", "testing"), [("Train", "TEST"), ("seg_train", "seg_val"), ("Training", "Testing")])  # fmt: skip
def test_parts_agree_on_labels_and_nothing_is_left_out_unsaid(training, testing, capsys):
    for name in (f"{training}/cat/a.gif", f"{training}/dog/a.jfif", "elsewhere/a.png", f"{testing}/Dog/a.PNG"):  # fmt: skip
        (path := Path("set", name) if "else" not in name else Path(name)).parent.mkdir(parents=True)
        Image.new("RGB", (2, 2)).save(path)
    Path(f"set/{training}/dog/more").symlink_to("../../../elsewhere")
    Path(f"set/{training}/dog/loop").symlink_to("..")
    write(f"set/{training}/cat/b.heic", "")
    parts = folders.split_folders(Path("set"))
    labels = [[label for _, label in folders.list_folder(part).files] for part in parts.values()]
    assert labels == [[0, 1, 1], [1]]
    assert "1 files are left out" in capsys.readouterr().err
    with pytest.raises(caffe.Error, match="holds the parts"):
        folders.list_folder(Path("set"))
