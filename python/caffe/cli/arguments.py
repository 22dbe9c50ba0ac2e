"""The command line, which takes flags as gflags does: one dash or two, before or after the verb."""

import argparse
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import caffe
from caffe._core import Error
from caffe.cli import (
    check,
    converters,
    describe,
    evaluate,
    model_flags,
    plot,
    predict,
    prepare,
    train,
)
from caffe.cli.devices import query_devices
from caffe.data.catalogue import DATA_SETS
from caffe.data.folders import IMAGENET300K
from caffe.models.recipes import RECIPES
from caffe.support.errors import suggestion

_SWITCHES = ("gray", "shuffle", "check_size", "encoded")
_UPGRADES = ("upgrade_net_proto_text", "upgrade_net_proto_binary", "upgrade_solver_proto_text")
_NOT_FLAGS = ("folder", "paths", "run", "verb")
_EFFECTS = ("stop", "snapshot", "none")

# Caffe accepts each of these with each of its verbs.
_CAFFE_FLAGS: dict[str, dict[str, Any]] = {
    "solver": {"metavar": "FILE", "help": "the solver prototxt"},
    "model": {"metavar": "FILE", "help": "the net prototxt"},
    "weights": {"metavar": "FILES", "help": "caffemodels to load, separated by commas"},
    "snapshot": {"metavar": "FILE", "help": "a solverstate to resume from"},
    "gpu": {"metavar": "ID", "help": "the GPU to use"},
    "iterations": {
        "type": int,
        "help": "how many batches (default: all the data in a test, or 50)",
    },
    "phase": {"choices": ("TRAIN", "TEST"), "type": str.upper, "help": "the net's phase"},
    "level": {"type": int, "help": "the net's level"},
    "stage": {"default": "", "metavar": "STAGES", "help": "the net's stages, separated by commas"},
    "sigint_effect": {"choices": _EFFECTS, "default": "stop", "help": "default: stop"},
    "sighup_effect": {"choices": _EFFECTS, "default": "snapshot", "help": "default: snapshot"},
    "plugin": {"action": "append", "default": [], "metavar": "FILE", "help": "a C++ layer to load"},
}

# The flags of gflags and glog that scripts pass. Logs always go to standard error.
_IGNORED = ("--logtostderr", "--alsologtostderr", "--colorlogtostderr")


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "0", "true", "false", "t", "f", "yes", "no", "y", "n"):
        raise argparse.ArgumentTypeError(f'"{text}" is neither true nor false')
    return text.lower()[0] in "1ty"


def _add_converters(verb: Callable[..., argparse.ArgumentParser]) -> None:
    backend: dict[str, Any] = {"type": str.lower, "choices": ("lmdb", "leveldb")}
    convert = verb("convert_imageset", converters.convert_imageset)
    convert.add_argument("root", help="the folder that the list's file names start from")
    convert.add_argument("list", help="a file name and a label on each line")
    convert.add_argument("database", type=Path)
    convert.add_argument("--backend", default="lmdb", **backend)
    for name in _SWITCHES:
        convert.add_argument(f"--{name}", type=_switch, default=False, metavar="[BOOL]")
    convert.add_argument("--resize_height", type=int, default=0)
    convert.add_argument("--resize_width", type=int, default=0)
    convert.add_argument("--encode_type", default="", help="such as png or jpg")

    extract = verb("extract_features", converters.extract_features)
    for name in ("weights", "model", "blobs", "databases"):
        extract.add_argument(name)
    extract.add_argument("batches", type=int)
    extract.add_argument("backend", **backend)
    extract.add_argument("mode", nargs="?", choices=("CPU", "GPU"), default="CPU")
    extract.add_argument("device_id", nargs="?", type=int, default=0)

    mean = verb("compute_image_mean", converters.compute_image_mean)
    mean.add_argument("database")
    mean.add_argument("output", nargs="?")
    mean.add_argument("--backend", help="accepted, but the folder shows its kind", **backend)
    upgrades = [verb(name, getattr(converters, name)) for name in _UPGRADES]
    for command in upgrades:
        command.add_argument("input")
        command.add_argument("output")
    for command in (mean, *upgrades):
        command.add_argument("--force", action="store_true", help="replace an output that differs")


def _add_reports(verb: Callable[..., argparse.ArgumentParser]) -> None:
    verb("summary", describe.summary, "model phase level stage plugin")
    draw = verb("draw", describe.draw)
    draw.add_argument("model")
    draw.add_argument("picture", help="such as net.png, net.svg or net.dot")
    draw.add_argument("--rankdir", choices=("LR", "TB", "BT", "RL"), default="LR")
    draw.add_argument("--phase", choices=("TRAIN", "TEST", "ALL"), type=str.upper)
    draw.add_argument("--display_lrm", action="store_true", help="show each lr_mult")
    curves = verb("plot", plot.plot)
    curves.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="or a _metrics.csv")
    curves.add_argument("--out", type=Path, help="the picture (default: LOG.png)")
    curves.add_argument("--csv", type=Path, help="the table (default: beside the picture)")


def _add_predict(command: argparse.ArgumentParser) -> argparse.ArgumentParser:
    command.add_argument("paths", nargs="+", metavar="PATH", help="images, folders or .npy files")
    command.add_argument("--top", type=int, default=1, metavar="K", help="classes for each file")
    command.add_argument(
        "--out", type=Path, metavar="FILE", help="a .csv, .npy or .npz (default: print)"
    )
    command.add_argument("--threshold", type=float, default=0.5, help="for boxes (default: 0.5)")
    command.add_argument(
        "--draw", type=Path, metavar="DIR", help="draw the results on the pictures"
    )
    model_flags.add_flags(command)
    return command


def _study(action: str) -> Callable[[argparse.Namespace], None]:
    return lambda options: getattr(importlib.import_module("caffe.cli.study"), action)(options)


def _add_study(study: argparse.ArgumentParser) -> None:
    actions = study.add_subparsers(metavar="ACTION", required=True)
    run = actions.add_parser(
        "run", help="train the runs of a design that a folder lacks", allow_abbrev=False
    )
    run.set_defaults(run=_study("run"))
    run.add_argument("design", help="mnist, cifar10 or a TOML file")
    run.add_argument("--out", metavar="DIR", type=Path, help="the study's folder")
    run.add_argument("--epochs", type=int)
    run.add_argument("--replicates", type=int)
    run.add_argument("--data", help="a named set, an LMDB, class folders or an .npz file")
    run.add_argument(
        "--dry-run", action="store_true", help="list the runs, and measure a time estimate"
    )
    run.add_argument("--gpu", metavar="IDS", help='"all", or numbers such as 0,2')
    run.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    run.add_argument(
        "--jobs", type=int, help="runs at once (default: 8 for each GPU, or the cores)"
    )
    run.add_argument("--scheduler", metavar="ADDRESS", help="of a Dask cluster")
    report = actions.add_parser(
        "report", help="analyse a study folder or a CSV file", allow_abbrev=False
    )
    report.set_defaults(run=_study("report"))
    report.add_argument("results", type=Path, metavar="DIR_OR_CSV")
    report.add_argument(
        "--out", metavar="DIR", type=Path, help="default: report, in the study's folder"
    )
    report.add_argument(
        "--response", metavar="COLUMN", help="default: the study's, or test_accuracy"
    )
    report.add_argument("--goal", choices=("highest", "lowest"), help="which response is best")
    report.add_argument("--factors", metavar="A,B,C")


def _normalised(word: str) -> str:
    """A gflags spelling as argparse needs it."""
    if word[:1] == "-" and word[1:3].isalpha() and len(word) > 2:
        word = f"-{word}"
    for name in _SWITCHES:
        word = {f"--{name}": f"--{name}=true", f"--no{name}": f"--{name}=false"}.get(word, word)
    return word


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}. See {self.prog} --help")


def _parser() -> tuple[_Parser, list[str]]:
    parser = _Parser(prog="caffe", description=(caffe.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"qcaffe {caffe.__version__}")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)

    def verb(name: str, run: Callable[[argparse.Namespace], None], flags: str = "") -> _Parser:
        command = verbs.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=run)
        for flag, settings in _CAFFE_FLAGS.items() if flags else ():
            hidden: dict[str, Any] = {} if flag in flags.split() else {"help": argparse.SUPPRESS}
            command.add_argument(f"--{flag}", **settings | hidden)
        return command

    new = verb("new", prepare.new)
    new.add_argument("model", nargs="?", help="such as mnist/FQReLU-QIP-1")
    new.add_argument("folder", nargs="?", type=Path)
    new.add_argument("--init", help="qhe (the default), qxavier, he or xavier")
    new.add_argument("--data", help="a folder of class folders, an .npz file or a named set")
    new.add_argument("--epochs", type=int, help="default: the paper's")
    new.add_argument("--recipe", choices=RECIPES, help="how it is trained (default: paper)")
    new.add_argument("--classes", type=int, help="default: the data's")
    new.add_argument("--image-size", type=int, help="default: the data's, or else the paper's")
    new.add_argument("--batch-size", type=int, help="default: the recipe's")
    new.add_argument("--cosine", action="store_true", help="for imagenet models: decay, not steps")
    new.add_argument("--augment", action="store_true", help="mirror and shift CIFAR-10 images")
    new.add_argument("--force", action="store_true", help="replace files that differ")
    new.add_argument("--list", action="store_true", help="print the names of the models")

    data = verb("data", prepare.data)
    data.add_argument("name", help=", ".join([*DATA_SETS, IMAGENET300K]))
    data.add_argument(
        "--from",
        dest="source",
        metavar="DIR",
        type=Path,
        help="import the official files from here",
    )
    data.add_argument("--lmdb", metavar="DIR", type=Path, help="also write DIR/train and DIR/test")

    training = verb(
        "train",
        train.train,
        "solver weights snapshot gpu level stage sigint_effect sighup_effect plugin",
    )
    training.add_argument(
        "--resume", action="store_true", help="go on from the newest snapshot, if there is one"
    )
    training.add_argument("--tensorboard", action="store_true", help="also write its events")
    for command in (
        training,
        _add_predict(verb("predict", predict.predict, "weights model gpu plugin")),
        verb("test", evaluate.test, "model weights iterations gpu level stage plugin"),
        verb("time", evaluate.benchmark, "model iterations phase gpu level stage plugin"),
        verb("check", check.check, "gpu"),
    ):
        command.add_argument(
            "--cpu", action="store_true", help="use the CPU even if there is a GPU"
        )
    export = verb("export", prepare.export, "model weights level stage")
    model_flags.add_flags(export)
    export.add_argument("--fixed-size", action="store_true", help="leave only ONNX's batch open")
    export.add_argument(
        "--no-check", action="store_false", dest="check", help="do not run the ONNX file"
    )
    export.add_argument("--format", choices=("caffe", "onnx"), type=str.lower, default="onnx")
    export.add_argument("--out", metavar="PATH", required=True, help="the suffixes are added")
    export.add_argument("--input-shape", metavar="C,H,W", help="instead of opening a data source")
    export.add_argument("--force", action="store_true", help="replace files that differ")
    verb("device_query", query_devices, "gpu")
    _add_study(verbs.add_parser("study", help="Run or analyse a factorial study."))
    _add_reports(verb)
    _add_converters(verb)
    return parser, list(verbs.choices)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser, verbs = _parser()
    words = [w for w in map(_normalised, arguments) if w.partition("=")[0] not in _IGNORED]
    valued = {f"--{flag}" for flag in _CAFFE_FLAGS}
    for index, word in enumerate(words):
        if not word.startswith("-") and (index == 0 or words[index - 1] not in valued):
            if word not in verbs:
                raise Error(
                    f'unknown verb "{word}"{suggestion(word, verbs) or ". See caffe --help"}'
                )
            words.insert(0, words.pop(index))
            break
    options, extra = parser.parse_known_args(words)
    while extra and "paths" in options and not extra[0].startswith("-"):  # on both sides of a flag
        options.paths.append(extra.pop(0))
    if extra:
        hint = ". Files follow a flag, such as --solver or --model"
        if extra[0].startswith("-"):
            flags = (f"--{flag}" for flag in vars(options) if flag not in _NOT_FLAGS)
            hint = (
                suggestion(extra[0].partition("=")[0], flags)
                or f". See caffe {options.verb} --help"
            )
        raise Error(f'{options.verb} does not take "{extra[0]}"{hint}')
    return options
