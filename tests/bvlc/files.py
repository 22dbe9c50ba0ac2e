"""Writes the files that the cases read into the working directory."""

import importlib.util
from pathlib import Path

import cv2
import h5py
import numpy as np

import caffe
from caffe.cli import main
from caffe.proto.files import write_binary


def write_files():
    random = np.random.RandomState(0)
    for i in range(3):
        cv2.imwrite(f"image {i}.png", random.randint(0, 256, (5 + i, 7 - i, 3), np.uint8))
    Path("images.txt").write_text("".join(f"image {i}.png {2 * i}\n" for i in range(3)))
    for i, rows in enumerate((5, 2)):
        with h5py.File(f"table{i}.h5", "w") as file:
            file["data"] = random.normal(size=(rows, 2, 3))
            file["label"] = random.randint(0, 8, rows)
    Path("tables.txt").write_text("table0.h5\ntable1.h5\n")
    write_binary(
        "matrix.binaryproto", caffe.io.array_to_blobproto(random.uniform(size=(1, 1, 4, 4)))
    )
    if importlib.util.find_spec("lmdb"):
        main(
            ["convert_imageset", "--resize_height=6", "--resize_width=5", "./", "images.txt", "raw"]
        )
        main(["convert_imageset", "--encoded", "./", "images.txt", "encoded"])
        main(["compute_image_mean", "raw", "mean.binaryproto"])


if __name__ == "__main__":
    write_files()
