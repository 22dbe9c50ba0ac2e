"""Compile caffe.proto into the descriptor that the package loads, so users need no protoc."""

import argparse
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

FOLDER = Path(__file__).resolve().parents[1] / "python" / "caffe" / "proto"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the descriptor is stale")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "caffe.desc")
        if protoc.main(["protoc", f"-I{FOLDER}", f"-o{output}", "caffe.proto"]):
            sys.exit(1)
        if not check:
            (FOLDER / output.name).write_bytes(output.read_bytes())
        elif (FOLDER / output.name).read_bytes() != output.read_bytes():
            sys.exit("caffe.desc is stale: run tools/compile_schema.py")


if __name__ == "__main__":
    main()
