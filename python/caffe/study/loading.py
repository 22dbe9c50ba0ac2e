"""Reads a design from a TOML file."""

import inspect
import itertools
import json
import math
import re
import runpy
import string
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from caffe._core import Error
from caffe.data.catalogue import DATA_SETS, NAMED_PREFIX
from caffe.data.splits import Origin
from caffe.engine.description import Description, may_run_in
from caffe.engine.prediction import is_loss, is_lower_better
from caffe.net_spec import NetSpec
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block, parse_text, to_text
from caffe.study.data import StudyData
from caffe.study.design import Cell, Design, Response
from caffe.study.folder import columns
from caffe.study.presets import PRESETS, load_preset
from caffe.study.templates import file_fields, fit_schedule
from caffe.support.errors import at_place, suggestion
from caffe.support.files import StrPath, as_file_name, read_bytes, read_utf8

MOST_RUNS = 100_000

# Each key's default, which also shows its type.
_KEYS: dict[str, Any] = {
    "name": "",
    "data": "",
    "image_size": 0,
    "pictures": True,
    "validation": 0.0,
    "response": "",
    "goal": "",
    "net": "",
    "builder": "",
    "code": [],
    "epochs": 10,
    "test_every": 1,
    "replicates": 5,
    "seed": 0,
    "factors": {},
    "solver": {},
    "baselines": {},
}

Values = dict[str, Any]


def _spelled(value: Any) -> str:
    return json.dumps(value) if isinstance(value, bool | list) else str(value)


def _fill(template: str, values: Values) -> str:
    known = set(values)
    if unknown := [
        name for name in string.Template(template).get_identifiers() if name not in known
    ]:
        raise Error(f'"${{{unknown[0]}}}" is not a factor{suggestion(unknown[0], known)}')
    return string.Template(template).safe_substitute({k: _spelled(v) for k, v in values.items()})


def _template_net(path: Path) -> tuple[Callable[[Values], Message], set[str]]:
    """A function from values to the net, and the names that it uses."""
    template = read_utf8(path, any_bytes=True)

    def build(values: Values) -> Message:
        with at_place(path):
            text = _fill(template, values)
        return Description(net := caffe_pb2.NetParameter(), parse_text(text, str(path), net)).param

    return build, set(string.Template(template).get_identifiers())


def _builder_net(
    reference: str, folder: Path, known: set[str]
) -> tuple[Callable[[Values], Message], set[str]]:
    file, _, name = reference.rpartition(":")
    read_bytes(folder / file if file else folder / reference)
    function = runpy.run_path(str(folder / (file or reference))).get(name)
    if not callable(function):
        raise Error(f'builder must be "FILE.py:FUNCTION", and "{reference}" names no function')
    parameters = inspect.signature(function).parameters
    used = (
        known
        if any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        else known & set(parameters)
    )

    def build(values: Values) -> Message:
        net = function(**{key: values[key] for key in used})
        return Description(
            net.to_proto() if isinstance(net, NetSpec) else net, Block(reference)
        ).param

    return build, used


def _solver(settings: Values, values: Values) -> Message:
    fields, lines = caffe_pb2.SolverParameter.DESCRIPTOR.fields_by_name, []
    for key, value in ({"base_lr": 0.01} | settings).items():
        if key not in fields:
            raise Error(f'[solver] has no setting "{key}"{suggestion(key, fields)}')
        if key.startswith(
            (
                "net",
                "train_net",
                "test_",
                "snapshot",
                "max_iter",
                "random_seed",
                "weights",
                "validation",
                "keep_best",
                "goal",
                "patience",
                "tensorboard",
            )
        ):
            raise Error(f"[solver] cannot set {key}: the study does")
        text = _fill(_spelled(value), values)
        lines.append(
            f"{key}: {json.dumps(text) if fields[key].type == fields[key].TYPE_STRING else text}"
        )
    parse_text("\n".join(lines), "[solver]", solver := caffe_pb2.SolverParameter())
    if not solver.HasField("momentum") and solver.type not in ("AdaGrad", "RMSProp"):
        solver.momentum = 0.9
    return solver


def _checked(given: Values) -> Values:
    for key, value in given.items():
        if key not in _KEYS:
            raise Error(f'unknown key "{key}"{suggestion(key, _KEYS)}')
        kind = type(_KEYS[key])
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise Error(f"{key} must be of type {kind.__name__}, not {value!r}")
    settings = _KEYS | given
    if (
        not settings["data"]
        or not settings["factors"]
        or bool(settings["net"]) == bool(settings["builder"])
    ):
        raise Error("a design needs data, [factors], and either a net or a builder")
    if min(settings[key] for key in ("epochs", "test_every", "replicates")) < 1:
        raise Error("epochs, test_every and replicates must be at least 1")
    for name, levels in settings["factors"].items():
        if (
            not isinstance(levels, list)
            or not levels
            or len({_spelled(x) for x in levels}) < len(levels)
        ):
            raise Error(f'factor "{name}" needs a list of different levels')
        if name.lower() in (*columns(), *columns(settings["response"] or "loss")):
            raise Error(f'a factor cannot be called "{name}", which is a column of runs.csv')
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not (
            settings["builder"] and name[:1].isalpha()
        ):
            raise Error(
                f'a factor cannot be called "{name}": use letters, digits and _, from a letter'
            )
    if len({name.casefold() for name in settings["factors"]}) < len(settings["factors"]):
        raise Error("the names of two factors differ only in letter case")
    if math.prod(map(len, settings["factors"].values())) * settings["replicates"] > MOST_RUNS:
        raise Error(f"a study has at most {MOST_RUNS:,} runs")
    return settings


def _cells(settings: Values, folder: Path, data: StudyData) -> list[Cell]:
    factors = settings["factors"]
    sizes = {2: ("length",), 3: ("height", "width"), 4: ("depth", "height", "width")}
    names = ("classes", "channels", *sizes.get(len(data.shape), ()))
    facts = dict(zip(names, (data.classes, *data.shape), strict=False))
    if settings["net"]:
        build, used = _template_net(folder / settings["net"])
    else:
        build, used = _builder_net(settings["builder"], folder, {*facts, *factors})
    in_solver = set(
        string.Template(" ".join(map(_spelled, settings["solver"].values()))).get_identifiers()
    )
    if unused := [name for name in factors if name not in used | in_solver]:
        raise Error(
            f'nothing uses the factor "{unused[0]}": put ${{{unused[0]}}} in the net or [solver]'
        )

    def cell(make: Callable[[Values], Message], levels: Values, model: str = "") -> Cell:
        net, solver = make(facts | levels), _solver(settings["solver"], facts | levels)
        fit_schedule(solver, net, data, settings["epochs"])
        return Cell(
            {k: _spelled(v) for k, v in levels.items()},
            to_text(net),
            to_text(solver),
            model,
            bool(model),
        )

    def crossed(names: list[str]) -> list[Values]:
        return [
            dict(zip(names, c, strict=True))
            for c in itertools.product(*(factors[n] for n in names))
        ]

    cells = [cell(build, levels) for levels in crossed(list(factors))]
    for model, file in settings["baselines"].items():
        make, own = _template_net(folder / str(file))
        cells += [
            cell(make, levels, model)
            for levels in crossed([n for n in factors if n in own | in_solver])
        ]
    if repeated := [name for name, count in Counter(c.name for c in cells).items() if count > 1]:
        raise Error(f'two cells would both be called "{repeated[0]}". Rename a level')
    return cells


def _response(settings: Values, cell: Cell) -> Response:
    """Without an accuracy, it is the first loss."""
    parse_text(cell.net, "net", net := caffe_pb2.NetParameter())
    layers = [layer for layer in net.layer if layer.top and may_run_in(layer, caffe_pb2.TEST)]
    output, goal = settings["response"], settings["goal"].lower()
    if not output and not any(layer.type == "Accuracy" for layer in layers):
        output = next((layer.top[0] for layer in layers if is_loss(layer)), "")
    makers = [layer for layer in layers if output in layer.top]
    lowest = is_lower_better(makers[-1]) if makers else False
    if goal not in ("highest", "lowest") and (goal or lowest is None):
        raise Error(f'say what is best for "{output}", with goal = "highest" or "lowest"')
    return Response(output, goal == "lowest" if goal else bool(lowest))


def _files(cells: list[Cell], folder: Path, code: Iterable[str]) -> dict[str, bytes]:
    """What the nets name, with the Python layers beside the design that `code` does not list."""
    names = set[str]()
    for text in {cell.net for cell in cells}:
        parse_text(text, "net", net := caffe_pb2.NetParameter())
        names.update(getattr(message, name) for message, name in file_fields(net))
        modules = (f"{x.python_param.module}.py" for x in net.layer if x.type == "Python")
        names.update(name for name in modules if name not in code and (folder / name).is_file())
    return {name: read_bytes(folder / as_file_name(name)) for name in sorted(names)}


def load_design(
    design: StrPath,
    epochs: int | None = None,
    replicates: int | None = None,
    data: str | None = None,
) -> Design:
    """The preset "mnist" or "cifar10", or a TOML file. The other arguments override it."""
    if any(count is not None and count < 1 for count in (epochs, replicates)):
        raise Error("epochs and replicates must be at least 1")
    if design in PRESETS:
        return load_preset(str(design), epochs, replicates, data)
    path = Path(design)
    if not path.exists():
        raise Error(
            f'"{design}" is neither mnist, cifar10 nor a file{suggestion(str(design), PRESETS)}'
        )
    text, overrides = read_utf8(path), {"epochs": epochs, "replicates": replicates, "data": data}
    with at_place(path):
        try:
            settings = _checked(tomllib.loads(text) | {k: v for k, v in overrides.items() if v})
        except tomllib.TOMLDecodeError as error:
            raise Error(str(error)) from None
        source = settings["data"]
        if not data and source.removeprefix(NAMED_PREFIX) not in DATA_SETS:
            source = str(path.parent / source)
        images = StudyData(
            Origin(source, *(settings[key] for key in ("validation", "image_size", "pictures")))
        )
        cells = _cells(settings, path.parent, images)
        code = {
            Path(file).name: read_utf8(path.parent / file, any_bytes=True)
            for file in map(str, settings["code"])
        }
        if len(code) < len(set(map(str, settings["code"]))):
            raise Error("the files in code need different names")
        return Design(
            settings["name"] or path.stem,
            {name: list(map(_spelled, levels)) for name, levels in settings["factors"].items()},
            cells,
            images,
            settings["replicates"],
            settings["epochs"],
            settings["test_every"],
            "validation" if settings["validation"] else "final",
            settings["seed"],
            code,
            files=_files(cells, path.parent, code),
            response=_response(settings, cells[0]),
        )
