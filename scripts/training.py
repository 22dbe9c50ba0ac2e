"""Trains one of the study's models through pycaffe, and draws how it went."""

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import caffe
from caffe import models
from caffe.data import catalogue
from caffe.training.monitor import Scores


@dataclass
class Curves(caffe.Monitor):
    train_loss: list[float] = field(default_factory=list)  # for each iteration
    test_loss: list[float] = field(default_factory=list)  # for each epoch
    accuracy: list[float] = field(default_factory=list)

    def trained(self, solver: caffe.Solver, losses: Sequence[float]) -> None:
        self.train_loss += losses

    def tested(self, solver: caffe.Solver, net_index: int, scores: Scores) -> None:
        self.test_loss.append(float(scores["loss"]))
        self.accuracy.append(100 * float(scores["accuracy"]))
        epoch, loss, accuracy = len(self.accuracy), self.test_loss[-1], self.accuracy[-1]
        print(f"epoch {epoch:3}  loss {loss:.4f}  accuracy {accuracy:.2f}%")


def count_confusions(net: caffe.Net, batches: int, classes: int) -> NDArray[np.int64]:
    """Rows are true classes and columns are predictions."""
    scores_name, labels_name = net.bottom_names["accuracy"]
    counts = np.zeros((classes, classes), np.int64)
    for _ in range(batches):
        blobs = net.forward([scores_name, labels_name])
        np.add.at(counts, (blobs[labels_name].astype(int), blobs[scores_name].argmax(1)), 1)
    return counts


def draw_curves(curves: Curves, title: str) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    figure.suptitle(title)
    loss, accuracy = figure.subplots(1, 2)
    epochs = np.arange(1, len(curves.accuracy) + 1)
    loss.plot(
        epochs, np.reshape(curves.train_loss, (len(epochs), -1)).mean(1), ".-", label="training"
    )
    loss.plot(epochs, curves.test_loss, ".-", label="test")
    loss.set(xlabel="epoch", ylabel="loss", ylim=0)
    loss.legend()
    accuracy.plot(epochs, curves.accuracy, ".-", color="C1")
    accuracy.set(xlabel="epoch", ylabel="test accuracy (%)")
    for axes in (loss, accuracy):
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    return figure


def draw_confusions(counts: NDArray[np.int64], classes: Sequence[str], title: str) -> Figure:
    figure = Figure((6, 6), layout="constrained")
    axes = figure.subplots()
    axes.imshow(np.sqrt(counts), cmap="Blues")  # the root keeps rare mistakes visible
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if count > counts.max() / 3 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour, size=8)
    axes.set_xticks(range(len(classes)), classes, rotation=45 if len(classes[0]) > 1 else 0)
    axes.set_yticks(range(len(classes)), classes)
    axes.set(xlabel="predicted class", ylabel="true class", title=title)
    return figure


def train(family: str, options: argparse.Namespace) -> None:
    if not options.cpu and caffe.has_gpu():
        caffe.set_mode_gpu()
    if options.seed is not None:
        caffe.set_random_seed(options.seed)
    name = f"{family}/{options.model.removeprefix(f'{family}/')}"
    project = models.build(name, options.init, options.data, options.epochs, options.augment)
    project.solver.test_initialization = False
    folder = options.out or Path("runs", f"{name.replace('/', '-')}-{datetime.now():%Y%m%d-%H%M%S}")

    solver = caffe.get_solver(project.write(folder))
    curves = Curves()
    solver.monitors.append(curves)
    solver.solve()

    classes = catalogue.find(options.data).classes
    counts = count_confusions(solver.test_nets[0], solver.param.test_iter[0], len(classes))
    draw_curves(curves, name).savefig(folder / "learning_curves.png", dpi=150)
    draw_confusions(counts, classes, name).savefig(folder / "confusion_matrix.png", dpi=150)
    print(
        f"Test accuracy: {counts.trace() / counts.sum():.2%}. Weights and pictures are in {folder}"
    )


def main(family: str, epochs: int) -> None:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--model", default="FQReLU-QIP-1", help="see caffe new --list")
    parser.add_argument("--init", help="qhe, qxavier, he or xavier")
    parser.add_argument("--data", default=family, help="a named data set")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--augment", action="store_true", help="mirror and shift CIFAR-10 images")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    parser.add_argument("--out", type=Path, help="default: a new folder under runs")
    logging.getLogger("caffe").setLevel(logging.WARNING)
    try:
        train(family, parser.parse_args())
    except caffe.Error as error:
        sys.exit(str(error))
