"""Load and run mutated prototxts, weights, states, LMDBs and images. Each must work or raise
caffe.Error: anything else, or ten seconds without an answer, is reported with its seed."""

import argparse
import contextlib
import faulthandler
import importlib
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import caffe
from caffe import models
from caffe.proto import caffe_pb2
from caffe.support.logs import log

SECONDS = 10
MOST_ELEMENTS = 200_000  # a larger net is loaded but not run, since it may rightly take long
NUMBERS = (
    0,
    0,
    1,
    2,
    3,
    4,
    5,
    8,
    -1,
    -2,
    -5,
    33,
    1000,
    65536,
    2**31 - 1,
    2**32 - 1,
    -(2**31),
    2**62,
    2**63 - 1,
)


def random_field(rng: random.Random, message: Any, depth: int = 0) -> str:
    field = rng.choice(message.fields)
    if field.message_type:
        inner = [
            random_field(rng, field.message_type, depth + 1)
            for _ in range(rng.randrange(3 - depth // 2))
        ]
        return f"{field.name} {{ {' '.join(inner)} }}"
    if field.enum_type:
        return f"{field.name}: {rng.choice(field.enum_type.values).name}"
    choices: dict[int, tuple[object, ...]] = {
        field.TYPE_BOOL: ("true", "false"),
        field.TYPE_STRING: ('""', '"b0"', '"x0"', '"data"', '"qhe"', '"bilinear"', r'"\0"'),
        field.TYPE_FLOAT: (0, -1, 0.5, 1e38, "nan", "inf"),
    }
    return f"{field.name}: {rng.choice(choices.get(field.type, NUMBERS))}"


def mutate_text(rng: random.Random, text: str) -> str:
    def replace(pattern: str, new: Callable[[re.Match[str]], object]) -> str:
        match = rng.choice(list(re.finditer(pattern, text)) or [None])
        return f"{text[: match.start()]}{new(match)}{text[match.end() :]}" if match else text

    def with_field(match: re.Match[str]) -> str:
        layer = caffe_pb2.LayerParameter.DESCRIPTOR
        field = layer.fields_by_name.get(match[1])
        return f"{match[0]} {random_field(rng, field.message_type if field else layer)} "

    match rng.randrange(12):
        case 0 | 1 | 2 | 3:
            return replace(r"(?<=[ \[])-?[\d.]+", lambda _: rng.choice(NUMBERS))
        case 4 | 5 | 6:
            return replace(r"(layer|\w+_param) {", with_field)
        case 7:
            return replace(r'(?<=type: ")[A-Z]\w+', lambda _: rng.choice(caffe.layer_type_list()))
        case 8:
            return replace(
                r'\w+: ("[^"]*"|[\w.]+)', lambda match: rng.choice(["", f"{match[0]} {match[0]}"])
            )
        case 9:
            return replace(
                r'(?<=(tom|top): ")\w+',
                lambda _: rng.choice(re.findall(r'top: "(\w+)', text) or [""]),
            )
        case 10:
            return replace(
                r"\[[\d, ]*\]", lambda _: rng.choices((0, 1, 2, 4, 8), k=rng.randrange(7))
            )
    return replace(r"(?s).{1,9}", lambda _: rng.choice(["", "{", "}", '"', "\\", "\0", "é"]))


def mutate_bytes(rng: random.Random, path: Path) -> None:
    content = bytearray(path.read_bytes())
    for _ in range(rng.choice([1, 1, 4, 40])):
        at = rng.randrange(len(content))
        content[at : at + rng.choice([1, 1, 4])] = rng.choice(
            [rng.randbytes(1), rng.randbytes(4), b"\xff" * 4, b"\0"]
        )
    path.write_bytes(content[: rng.randrange(len(content))] if rng.random() < 0.2 else content)


def exercise(path: str, phase: int) -> None:
    net = caffe.Net(path, phase)
    sizes = [blob.count for blob in net.blobs.values()] + [
        b.count for layer in net.layers for b in layer.blobs
    ]
    if sum(sizes) < MOST_ELEMENTS:
        net.forward()
        net.backward()


class Fuzzer:
    """Works in a copy of a folder of good files."""

    def __init__(self) -> None:
        cases, files = map(importlib.import_module, ("cases", "files"))
        files.write_files()
        self.nets = [
            f'layer {{ name: "source" type: "{n.split()[0]}" {text} }}'
            for n, text in cases.SOURCES.items()
        ]
        self.sources = dict(zip(cases.SOURCES, self.nets, strict=True))
        for case in cases.LAYERS:
            cases.build(caffe, case)
            self.nets.append(Path("case.prototxt").read_text())
        project = models.build("mnist/FQReLU-QFC-1-4", data="mnist-sample")
        project.train_test.layer[0].data_param.batch_size = 2
        self.nets += [project.files()["deploy.prototxt"]] * 8
        self.solver = Path(project.write(".")).read_text()
        cases.build(caffe, cases.names()["Scale1"])
        shutil.copy("case.prototxt", "small.prototxt")
        for kind in ("BINARYPROTO", "HDF5"):
            Path("small.solver").write_text(
                f'net: "small.prototxt" base_lr: 0.1 lr_policy: "fixed" snapshot_format: {kind}'
            )
            caffe.get_solver("small.solver").snapshot()

    def run(self, rng: random.Random) -> None:
        kind = rng.random()
        if kind < 0.75:
            text = rng.choice(self.nets) if kind < 0.72 else self.solver
            for _ in range(rng.choice([1, 1, 2, 3])):
                text = mutate_text(rng, text)
            Path("mutated.prototxt").write_text(text)
            if kind < 0.72:
                return exercise("mutated.prototxt", rng.choice([caffe.TRAIN, caffe.TEST]))
            solver = caffe.get_solver("mutated.prototxt")
            solver.param.test_initialization = False
            return solver.step(1 if solver.param.iter_size < 100 else 0)
        source = rng.choice(["Data", "Data encoded", "ImageData", "HDF5Data"])
        files = {
            "Data": "raw/data.mdb",
            "Data encoded": "encoded/data.mdb",
            "ImageData": "*.png",
            "HDF5Data": "[!s]*.h5",
        }
        path = rng.choice(sorted(Path().glob("small_iter_0.*" if kind < 0.96 else files[source])))
        original = path.read_bytes()
        try:
            mutate_bytes(rng, path)
            if kind < 0.96:
                caffe.get_solver("small.solver").restore(
                    path.name.replace("caffemodel", "solverstate")
                )
            else:
                Path("mutated.prototxt").write_text(self.sources[source])
                exercise("mutated.prototxt", caffe.TEST)
        finally:
            path.unlink()  # it may still be mapped
            path.write_bytes(original)


def work(seeds: range) -> None:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "bvlc"))
    log.setLevel("ERROR")
    if "ASAN_OPTIONS" not in os.environ:  # which needs the address space, and has its own limit
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    fuzzer = Fuzzer()
    for seed in seeds:
        print(seed, flush=True)
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        with contextlib.suppress(caffe.Error):
            fuzzer.run(random.Random(seed))
    faulthandler.cancel_dump_traceback_later()


def supervise(seeds: range) -> int:
    """Returns how many failed."""
    failures = 0
    while seeds:
        with tempfile.TemporaryDirectory() as folder:
            command = [
                sys.executable,
                str(Path(__file__).resolve()),
                "--worker",
                f"--first={seeds.start}",
                f"--count={len(seeds)}",
            ]
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace"
            )
            if done.returncode == 0:
                break
            if not done.stdout:
                sys.exit(done.stderr)
            seed = int(done.stdout.split()[-1])
            failures += 1
            text = Path(folder, "mutated.prototxt")
            print(f"Seed {seed} ended with status {done.returncode}:\n{done.stderr[-2500:]}")
            print(
                "The last prototxt:", text.read_text()[:2500] if text.exists() else "", flush=True
            )
        seeds = range(seed + 1, seeds.stop)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument(
        "--worker", action="store_true", help="run here, in this process and folder"
    )
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.worker:
        return work(seeds)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = sum(
            pool.map(supervise, (seeds[i : i + 1000] for i in range(0, len(seeds), 1000)))
        )
    print(f"{failures} failures in {len(seeds)} mutations")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
