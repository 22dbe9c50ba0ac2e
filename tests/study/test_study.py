"""Running studies: designs, data, the folder, and Dask workers."""

import csv
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe
from caffe import study
from caffe.cli import main
from caffe.data.splits import Origin, Splits
from caffe.study.folder import StudyFolder
from support import ROOT, run_python, write

NET = """
layer { name: "data" type: "Data" top: "data" top: "label" data_param { batch_size: 16 } }
layer {
  name: "hidden" type: "QFC" bottom: "data" top: "hidden"
  inner_product_param { num_output: ${units} }
}
layer { name: "act" type: "${activation}" bottom: "hidden" top: "act" }
layer {
  name: "scores" type: "QIP" bottom: "act" top: "scores"
  inner_product_param { num_output: ${classes} }
}
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }
layer { name: "accuracy" type: "Accuracy" bottom: "scores" bottom: "label" top: "accuracy" }
"""
FACTORS = '[factors]\nactivation = ["FQReLU", "SQReLU"]\nunits = [2, 4]\n'
CPU = study.Resources("none")


def design(top="", factors=FACTORS, net=NET, source='net = "net.prototxt"', **overrides):
    rng = np.random.RandomState(0)
    labels = rng.randint(3, size=250)
    images = rng.randn(3, 4, 2, 2)[labels] + 1.5 * rng.randn(250, 4, 2, 2)
    np.savez("d.npz", x_train=images[:200], y_train=labels[:200],
             x_test=images[200:], y_test=labels[200:])  # fmt: skip
    write("net.prototxt", net)
    write("design.toml", f'data = "d.npz"\n{source}\nepochs = 3\nreplicates = 2\n{top}\n{factors}')
    return study.load_design("design.toml", **overrides)


def read(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def outcome(folder):
    """All of a study but its timings."""
    rows = [row | {"seconds": None} for row in read(f"{folder}/runs.csv")]
    return rows, [Path(folder, "runs", row["run"], "best.caffemodel").read_bytes() for row in rows]


def test_a_run_does_not_depend_on_its_neighbours(device):
    gpu = "none" if device == "cpu" else "all"
    rows = study.run(design(), "alone", study.Resources(gpu, jobs=1))
    study.run(design(), "together", study.Resources(gpu, jobs=8))
    assert outcome("alone") == outcome("together")
    assert len({row["seed"] for row in rows}) == 8
    assert np.mean([row["test_accuracy"] for row in rows]) > 0.5


def test_kept_weights_score_as_recorded_on_every_test_image():
    for row in study.run(design("validation = 0.2", epochs=6, replicates=1), "out", CPU):
        folder = Path("out/runs", row["run"])
        curve = read(folder / "curve.csv")[1:]
        best = max(curve, key=lambda point: float(point["validation_accuracy"]))
        assert row["epoch"] == int(best["epoch"])
        assert row["final_test_accuracy"] == float(curve[-1]["test_accuracy"])

        text = (folder / "train_test.prototxt").read_text()
        inputs = 'input: "data" input_shape { dim: [50, 4, 2, 2] } input: "label" '
        inputs += "input_shape { dim: 50 } "
        deploy = write("deploy.prototxt", inputs + text[text.index('layer {\n  name: "hidden"') :])
        net = caffe.Net(deploy, caffe.TEST, weights=str(folder / "best.caffemodel"))
        with np.load("d.npz") as data:
            scores = net.forward(data=data["x_test"], label=data["y_test"])
        assert scores["accuracy"] == pytest.approx(row["test_accuracy"])


def test_data_sorted_by_label_is_shuffled(rng):
    design()
    labels = np.repeat(np.arange(3), 500)
    images = rng.normal(size=(3, 4, 2, 2))[labels] + 2 * rng.normal(size=(1500, 4, 2, 2))
    np.savez("sorted.npz", x=images, y=labels)
    rows = study.run(design(data="sorted.npz", epochs=1), "out", CPU)
    assert min(row["test_accuracy"] for row in rows) > 0.65


def test_more_replicates_add_only_those():
    first = study.run(design(), "out", CPU)
    added = []
    rows = study.run(design(replicates=3), "out", CPU, lambda row, *_: row and added.append(row))
    assert rows[:8] == first
    assert [row["replicate"] for row in added] == [3] * 4


def test_another_design_or_process_is_refused():
    study.run(design(), "out", CPU)
    before = outcome("out")
    with pytest.raises(caffe.Error, match="other epochs"):
        study.run(design(epochs=4), "out", CPU)
    with StudyFolder(Path("out"), design()).locked(), pytest.raises(caffe.Error, match="another p"):
        study.run(design(), "out", CPU)
    assert outcome("out") == before


def wait_for_a_run(folder):
    deadline = time.monotonic() + 120
    while not list(Path(folder).glob("runs/*")):
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_study_carries_on(stop):
    study.run(design(epochs=40, replicates=8), "whole", CPU)
    command = ["study", "run", "design.toml", "--out=out", "--cpu", "--epochs=40", "--replicates=8"]
    with subprocess.Popen([sys.executable, "-m", "caffe", *command]) as process:
        wait_for_a_run("out")
        process.send_signal(stop)
    assert process.returncode
    assert main(command) == 0
    assert outcome("out") == outcome("whole")


def test_a_run_that_diverges_is_flagged_and_kept():
    factors = FACTORS + 'rate = [0.01, 1e20]\n[solver]\nbase_lr = "${rate}"'
    rows = study.run(design(factors=factors, replicates=1), "out", CPU)
    assert [row["diverged"] for row in rows] == [False, True] * 4
    assert all(0 <= row["test_accuracy"] <= 1 for row in rows)
    assert "4 runs diverged" in study.write_report("out", "report").read_text()


LAYER = """
import caffe

class Scale(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = GAIN * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = GAIN * top[0].diff
"""


def design_with_code(gain=1, **overrides):
    write("mine.py", LAYER.replace("GAIN", str(gain)))
    layer = 'type: "Python" python_param { module: "mine" layer: "Scale" }'
    net = NET.replace('type: "${activation}"', layer)
    return design('code = ["mine.py"]', "[factors]\nunits = [2, 4]", net, **overrides)


def test_edited_code_is_not_mistaken_for_the_old():
    assert study.run(design_with_code(1), "one", CPU)[0]["train_accuracy"] > 0.6
    assert study.run(design_with_code(0), "zero", CPU)[0]["train_accuracy"] < 0.45


def test_a_plugin_layer_is_a_level():
    shutil.copy(ROOT / "examples" / "softsign.cpp", ".")
    design('code = ["softsign.cpp"]', FACTORS.replace("FQReLU", "Softsign"))
    result = run_python("-m", "caffe", "study", "run", "design.toml", "--out=out")
    assert result.returncode == 0, result.stderr
    assert [row["activation"] for row in read("out/runs.csv")].count("Softsign") == 4


def test_dask_workers_survive_a_kill_and_match_a_local_run(tmp_path):
    distributed = pytest.importorskip("distributed")
    wanted = design_with_code(epochs=15, replicates=8)
    study.run(wanted, "local", CPU)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    shared = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    shared.append(f"--scheduler-file={tmp_path}/scheduler.json")
    worker = ["worker", "--no-nanny", "--nthreads=1"]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *role, *shared], cwd=elsewhere)
        for role in (["scheduler", "--port=0"], worker, worker)
    ]
    try:
        with distributed.Client(scheduler_file="scheduler.json", timeout=120) as client:
            client.wait_for_workers(2, 120)
            resources = study.Resources("none", scheduler=client.scheduler.address)
        study.run(wanted, "remote", resources, lambda _, done, __: done > 3 and processes[1].kill())
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert outcome("remote") == outcome("local")


def test_a_builder_and_a_baseline():
    write(
        "build.py",
        "from caffe.proto import caffe_pb2\nfrom google.protobuf.text_format import Parse\n"
        "from string import Template\n"
        f"def net(**values): return Parse(Template({NET!r}).substitute(values), "
        "caffe_pb2.NetParameter())",
    )
    write("real.prototxt", NET.replace("${activation}", "TanH"))
    factors = FACTORS + '[baselines]\nsmooth = "real.prototxt"'
    built = study.run(design("", factors, source='builder = "build.py:net"'), "built", CPU)
    study.run(design("", factors), "filled", CPU)
    assert outcome("built") == outcome("filled")
    assert sum(row["baseline"] for row in built) == 4
    assert "the best baseline, smooth" in study.write_report("built", "report").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top": "epoch = 3"}, r'design.toml.*"epoch".*epochs'),
        ({"top": "seed = "}, r"design.toml.*line 5"),
        ({"top": 'validation = "10%"'}, "validation must be"),
        ({"factors": FACTORS + "depth = [1, 2]"}, 'nothing uses the factor "depth"'),
        ({"factors": FACTORS + "[solver]\nbase_rl = 1"}, "base_lr"),
        ({"factors": FACTORS.replace("4]", "2]")}, "different levels"),
        ({"factors": FACTORS.replace("SQ", "SX")}, r"SXReLU 2.*SXReLU"),
        ({"net": NET.replace("${units}", "${unit}")}, r"units"),
        ({"top": 'response = "acc"'}, 'has no output "acc"'),
        ({"top": 'goal = "best"'}, 'with goal = "highest" or "lowest"'),
        ({"replicates": 10**9}, "at most 100,000"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(changes, message):
    with pytest.raises(caffe.Error, match=message):
        study.run(design(**changes), "out", CPU)
    assert not Path("out").exists()


def test_class_folders_and_databases_give_the_same_data(rng):
    pytest.importorskip("lmdb")
    names = [f"images/{kind}/{i}.png" for kind in ("cat", "dog") for i in range(5)]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (6, 5, 3), np.uint8)).save(name)
    write("images/cat/.DS_Store", "")
    write("list.txt", "".join(f"{name} {i // 5}\n" for i, name in enumerate(names)))
    assert main(["convert_imageset", "./", "list.txt", "db"]) == 0
    folders, database = Splits(Origin("images")), Splits(Origin("db"))
    assert (folders.size("train"), folders.size("test"), folders.classes) == (8, 2, 2)
    assert (folders.colour, database.colour) == ("RGB", "BGR")
    np.testing.assert_array_equal(folders.splits["test"][0], database.splits["test"][0][:, ::-1])
    np.testing.assert_array_equal(folders.splits["test"][1], database.splits["test"][1])


def test_the_preset_is_the_papers_and_reports_its_claims(rng):
    preset = study.load_design("mnist", data="mnist-sample")
    assert (len(preset.cells), preset.replicates, preset.epochs) == (50, 10, 100)
    np.savez("few.npz", x=rng.integers(0, 256, (20, 28, 28), np.uint8), y=np.arange(20) % 10)
    options = ["--data=few.npz", "--epochs=1", "--replicates=2", "--out=out", "--cpu"]
    assert main(["study", "run", "mnist", *options]) == main(["study", "report", "out"]) == 0
    page = Path("out/report/report.html").read_text()
    assert page.count("reproduced</td>") == 11
    assert "flatters" in page
    assert [row["df"] for row in read("out/report/anova.csv")][:4] == ["1", "1", "3", "2"]
    assert Path("out/report/plots/figure-6.pdf").exists()


def test_the_example_has_a_dry_run(capsys):
    assert main(["study", "run", str(ROOT / "examples/study/design.toml"), "--dry-run"]) == 0
    assert "32 runs of 3 epochs on mnist-sample.\nEstimate: " in capsys.readouterr().out


def test_a_stored_folder_of_format_1_opens_and_grows():
    shutil.copytree(ROOT / "tests/stored/study_format_1", "out")
    stored = [json.loads(path.read_text()) for path in Path("out").glob("runs/*/result.json")]
    rows = study.run(design(replicates=2), "out", CPU)
    assert (len(stored), len(rows)) == (4, 8)
    assert all(row in rows for row in stored)
    assert study.write_report("out", "report").exists()


def test_a_dry_run_lists_the_runs_and_writes_nothing(capsys, monkeypatch):
    monkeypatch.setattr(study.estimate, "_SAMPLE_SECONDS", 0)
    runs = list(design().runs())
    assert main(["study", "run", "design.toml", "--cpu", "--dry-run", "--out", "out"]) == 0
    listing = capsys.readouterr().out
    assert all(run.cell.name in listing for run in runs)
    assert not Path("out").exists()


def test_a_mean_file_is_found_beside_the_design_and_cannot_change(monkeypatch):
    def mean(value):
        blob = caffe.io.array_to_blobproto(np.full((4, 2, 2), value))
        (home / "mean").write_bytes(blob.SerializeToString())
        return study.load_design(home / "design.toml", epochs=1)

    home, read_only = Path.cwd(), Path(write("home", "")).absolute()
    design()
    write("net.prototxt", NET.replace("data_param", 'transform_param { mean_file: "mean" } data_param'))  # fmt: skip
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("CAFFE_KERNEL_DIR", str(read_only / "kernels"))
    assert len(study.run(mean(0), "out", CPU)) == 8
    with pytest.raises(caffe.Error, match="other files"):
        study.run(mean(1), "out", CPU)


FRAGILE = """import caffe, os
class Fragile(caffe.Layer):
    def forward(self, bottom, top):
        if bottom[0].shape[1] == 8 and not os.path.exists("mended"): %s
"""


def fragile_design(fault):
    write("fragile.py", FRAGILE % fault)
    layer = 'layer { name: "p" type: "Python" bottom: "act" python_param { module: "fragile" layer: "Fragile" } }'
    net = NET.replace("${activation}", "TanH") + layer
    return design(factors="[factors]\nunits = [2, 3, 4]", net=net, replicates=1, epochs=1)


def test_a_run_that_fails_is_recorded_and_tried_again_later():
    with pytest.raises(caffe.Error, match=r"1 of 3 runs failed.*ZeroDivision"):
        study.run(fragile := fragile_design("1 / 0"), "out", CPU)
    assert (len(read("out/runs.csv")), len(read("out/failed.csv"))) == (2, 1)
    write("mended", "")
    assert len(study.run(fragile, "out", CPU)) == 3 and not Path("out/failed.csv").exists()


def test_a_run_that_kills_its_worker_costs_no_other():
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}  # fmt: skip
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster,
        pytest.raises(caffe.Error, match=r"1 of 3 runs failed.* 2_.*its worker died"),
    ):
        resources = study.Resources("none", scheduler=cluster.scheduler_address)
        study.run(fragile_design("os._exit(1)"), "out", resources)
    assert [row["units"] for row in read("out/runs.csv")] == ["3", "4"]


def test_any_factor_name_is_reported_or_refused_before_training():
    def named(*names):
        net = NET.replace("activation", names[0]).replace("units", names[1])
        return design(factors=FACTORS.replace("activation", names[0]).replace("units", names[1]), net=net, epochs=1)  # fmt: skip

    for index, names in enumerate([("mean", "count"), ("y", "index"), ("name", "width")]):
        study.run(named(*names), out := f"out{index}", CPU)
        assert study.write_report(out, f"{out}/report").exists()
    for names in (("_epoch", "b"), ("a", "A"), ("seed", "b")):
        with pytest.raises(caffe.Error, match="factor"):
            named(*names)


def test_a_regression_is_studied_and_each_run_works_from_its_folder(rng, capfd):
    clean = rng.normal(size=(150, 2, 12)).astype("f4")
    np.savez("waves.npz", x=clean + rng.normal(0, 0.3, clean.shape), y=clean)
    write("net.prototxt", """
        layer { name: "d" type: "Data" top: "noisy" top: "clean" data_param { batch_size: 16 } }
        layer { name: "c" type: "Convolution" bottom: "noisy" top: "c" convolution_param {
          num_output: ${channels} kernel_size: 1 weight_filler { type: "xavier" } } }
        layer { name: "e" type: "EuclideanLoss" bottom: "c" bottom: "clean" top: "misfit" }""")  # fmt: skip
    write("d.toml", 'data = "waves.npz"\nnet = "net.prototxt"\npictures = false\nvalidation = 0.2\nepochs = 3\nreplicates = 3\n[factors]\nrate = [1e-5, 0.01]\n[solver]\nbase_lr = "${rate}"\nema_decay = 0.5')  # fmt: skip
    assert main(["study", "run", "d.toml", "--cpu", "--out", "first"]) == 0
    Path("first").rename("out")
    assert main(["study", "report", "out"]) == 0
    page = Path("out/report/report.html").read_text()
    assert "lowest mean is blue" in page and "Each dot is a run" in page
    assert page.index("<td>0.01</td>") < page.index("<td>1e-05</td>")
    for fact in ("96 for training", "base_lr 0.01 or 1e-05", "batch_size 16", f"qcaffe ({caffe.__version__})"):  # fmt: skip
        assert fact in page

    run = min(Path("out/runs").iterdir())
    row = json.loads((run / "result.json").read_text())
    capfd.readouterr()
    assert main(["test", "--cpu", "--model", f"{run}/train_test.prototxt", "--weights", f"{run}/best.caffemodel"]) == 0  # fmt: skip
    assert float(capfd.readouterr().err.split("misfit = ")[-1].split()[0]) == pytest.approx(row["test_misfit"], 1e-5)  # fmt: skip
    model = caffe.load(run / "best.caffemodel")
    assert model.evaluate("out/data.json#test")["misfit"] == pytest.approx(row["test_misfit"], 1e-5)
    caffe.set_num_threads(1)
    again = caffe.get_solver(run / "solver.prototxt")
    again.solve()
    assert again.test()["misfit"] == pytest.approx(row["final_test_misfit"], 1e-6)
    np.savez("waves.npz", x=clean, y=clean)
    with pytest.raises(caffe.Error, match="has changed since the study"):
        caffe.get_solver(run / "solver.prototxt")
