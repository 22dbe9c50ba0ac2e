"""How a study was done, in sentences that a paper can take over."""

from collections.abc import Iterable
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from google.protobuf import text_format

from caffe.data.splits import DESCRIPTION
from caffe.engine.description import may_run_in
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import read_text
from caffe.study.folder import read_json
from caffe.study.report.results import Results
from caffe.study.report.wording import listed
from caffe.support.installation import VERSION

_NOT_OF_THE_RECIPE = ("net", "paths_", "random_seed", "snapshot", "test_", "display", "max_iter")
_SCORED = {
    "final": "after the last epoch",
    "validation": "at the epoch that was best on the validation part",
    "test": "at the epoch that was best on that same part, which flatters them",
}


def _settings(message: Message) -> dict[str, str]:
    found: dict[str, list[str]] = {}
    for line in text_format.MessageToString(message).splitlines():
        name, _, value = line.strip().partition(": ")
        if value and not name.startswith(_NOT_OF_THE_RECIPE):
            found.setdefault(name, []).append(value.strip('"'))
    return {name: "/".join(values) for name, values in found.items()}


def _recipe(run: Path) -> dict[str, str]:
    read_text(run / "solver.prototxt", solver := caffe_pb2.SolverParameter())
    read_text(run / "train_test.prototxt", net := caffe_pb2.NetParameter())
    found = {"type": solver.type} | _settings(solver)
    for layer in (layer for layer in net.layer if may_run_in(layer, caffe_pb2.TRAIN)):
        if layer.type == "Data":
            found |= {"batch_size": str(layer.data_param.batch_size)} | _settings(
                layer.transform_param
            )
        found |= _settings(layer.loss_param)
    return found


def _any_of(values: Iterable[Any]) -> str:
    return " or ".join(dict.fromkeys(map(str, values)))


def _data(folder: Path, study: dict[str, Any]) -> str:
    text = f"The data was {study['data']} (SHA-256 as loaded: {study['data_checksum'][:16]})"
    if not (folder / DESCRIPTION).exists():
        return f"{text}."
    about = read_json(folder / DESCRIPTION)
    sizes = listed([f"{count:,} for {part}" for part, count in about["sizes"].items()])
    sizes = sizes.replace("for train", "for training").replace("for test", "for testing")
    return f"{text}, with records of shape {' x '.join(map(str, about['shape']))}: {sizes}."


def _of_study(results: Results, folder: Path) -> dict[str, str]:
    study, runs = results.study, pd.concat([results.runs, results.baselines])
    levels = listed([f"{name} ({', '.join(own)})" for name, own in study["factors"].items()])
    cells = runs.drop_duplicates([*study["factors"], "model"])["run"]
    recipes = [_recipe(folder / "runs" / name) for name in cells]
    names = dict.fromkeys(name for recipe in recipes for name in recipe)
    settings = (f"{n} {_any_of(recipe.get(n, 'unset') for recipe in recipes)}" for n in names)
    versions = runs.reindex(columns=["qcaffe version"]).iloc[:, 0].fillna("version not recorded")
    return {
        "Data": _data(folder, study),
        "Design": (
            f"The design crossed {levels}. Its {len(cells)} cells, any baselines included, were "
            f"trained {len(runs)} times in all, for {study['epochs']} epochs each. Runs were "
            f"scored on the test part {_SCORED[study['selection']]}. "
            f"{int(runs['diverged'].sum())} diverged."
        ),
        "Recipe": f"In Caffe's terms: {', '.join(settings)}.",
        "Seeds": (
            f"Each run's seed, which sets its starting weights, order of records and augmentation, "
            f"was derived from the study's seed {study['seed']}, its cell and its replicate. "
            "runs.csv lists them."
        ),
        "Training": (
            f"The runs were trained by qcaffe ({_any_of(versions)}) on {_any_of(runs['device'])}, "
            f"and took {timedelta(seconds=round(runs['seconds'].sum()))} (h:mm:ss) in all."
        ),
    }


def describe(results: Results) -> dict[str, str]:
    """A paragraph under each heading."""
    libraries = listed([f"{name} {version(name)}" for name in ("statsmodels", "scipy")])
    analysis = (
        f"The response was {results.response}, where {'lower' if results.lowest else 'higher'} is "
        "better. It was analysed by a factorial ANOVA with Type II sums of squares, from which "
        "interactions that were not significant were dropped, and by Tukey's HSD, both at the 5% "
        f"level, with qcaffe {VERSION}, {libraries}."
    )
    return (_of_study(results, results.folder) if results.folder else {}) | {"Analysis": analysis}
