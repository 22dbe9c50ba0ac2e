"""Trains the ResNet families on one data set, and tabulates them as Shahadat and Maida do.

Run it again with the same --out, and it goes on where it stopped.
"""

import argparse
import csv
import logging
import statistics
import sys
import time
from pathlib import Path

import caffe
from caffe import models
from caffe.models.resnets import BLOCKS, FAMILIES

COLUMNS = (
    "Model",
    "Parameters",
    "Inference (ms)",
    "Training top-1",
    "Validation top-1",
    "Validation top-5",
)


def add_training_set_test(project: models.Project) -> None:
    """A second test net scores the training images, without their augmentation."""
    training, validation = project.train_test.layer[:2]
    project.train_test.layer.insert(2, validation)
    scored = project.train_test.layer[2]
    scored.data_param.source = training.data_param.source
    scored.data_param.batch_size = training.data_param.batch_size
    scored.include[0].stage.append("training set")
    validation.include[0].not_stage.append("training set")


def training_accuracy(folder: Path, solver: caffe.Solver) -> float:
    net = caffe.Net(folder / "train_test.prototxt", caffe.TEST, stages=["training set"])
    solver.share_weights(net)
    return statistics.fmean(
        float(net.forward()["accuracy"]) for _ in range(solver.param.test_interval)
    )


def inference_milliseconds(folder: Path, solver: caffe.Solver) -> float:
    """For one image."""
    net = caffe.Net(folder / "deploy.prototxt", caffe.TEST)
    solver.share_weights(net)
    times = []
    for _ in range(21):
        start = time.perf_counter()
        net.forward()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def measure(name: str, options: argparse.Namespace) -> list[str]:
    project = models.build(
        f"imagenet/{name}",
        data=options.data,
        epochs=options.epochs,
        image_size=options.image_size,
        batch_size=options.batch_size,
        cosine=options.cosine,
    )
    project.solver.random_seed = options.seed
    project.solver.base_lr = options.rate or project.solver.base_lr
    add_training_set_test(project)
    solver = caffe.get_solver(project.write(folder := options.out / name))
    solver.resume()
    solver.solve()
    scores = solver.test()
    shares = [training_accuracy(folder, solver), scores["accuracy"], scores.get("top5", 1)]
    milliseconds = inference_milliseconds(folder, solver)
    return [
        name,
        f"{solver.net.learned_parameters():,}",
        f"{milliseconds:.1f}",
        *(f"{share:.1%}" for share in shares),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", default="imagenet300k", help="a named set, or a folder with train and val"
    )
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--depths", nargs="+", type=int, choices=BLOCKS, default=[26])
    for flag in ("--epochs", "--image-size", "--batch-size"):
        parser.add_argument(flag, type=int, help="as for caffe new")
    parser.add_argument("--cosine", action="store_true", help="as for caffe new")
    parser.add_argument("--rate", type=float, help="instead of the paper's 0.1")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    parser.add_argument("--out", type=Path, default=Path("runs/families"))
    options = parser.parse_args()
    logging.getLogger("caffe").setLevel(logging.WARNING)
    rows = [list(COLUMNS)]
    print("|", " | ".join(COLUMNS), "|\n|" + "---|" * len(COLUMNS))
    try:
        if not options.cpu and caffe.has_gpu():
            caffe.set_mode_gpu()
        for name in (
            f"{family}-{depth}" for depth in options.depths for family in options.families
        ):
            rows.append(measure(name, options))
            print("|", " | ".join(rows[-1]), "|", flush=True)
    except caffe.Error as error:
        sys.exit(str(error))
    with (options.out / "comparison.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    main()
