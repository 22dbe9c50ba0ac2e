"""Inference on one image on the CPU, beside ONNX Runtime on the exported model."""

import argparse
from functools import partial

import numpy as np
import onnxruntime

import caffe
from benchmarks import subjects
from benchmarks.measuring import Table, repeated, scaled, seconds_each, share_of_limit
from caffe import _core, models
from caffe.engine import device
from caffe.export import export

DEFAULT = [name for name, model in models.MODELS.items() if model.is_quaternion] + [
    "imagenet/qresnet-26",
    "imagenet/repaa-26",
]


def run(options: argparse.Namespace) -> None:
    table = Table(
        "Microseconds for one image", "Model", "qcaffe", "ONNX Runtime", "Speed-up", "Limit"
    )
    for name in options.models or DEFAULT:
        with device.using(_core.cpu_backend()):
            solver = subjects.trainer(subjects.from_deploy(models.build(name).deploy, 1))
            solver.net.forward()  # for the batch norms
            solver.net.save("weights")
            net = caffe.Net("subject/deploy.prototxt", caffe.TEST, weights="weights")
            export(
                "subject/deploy.prototxt",
                "weights",
                "onnx",
                "model",
                overwrite=True,
                fixed_size=True,
                check=False,
            )
            image, runs = np.array(solver.net.blobs["data"].data), []
            for threads in {1, _core.cpu_threads()}:
                settings = onnxruntime.SessionOptions()
                settings.intra_op_num_threads = threads
                runs.append(
                    repeated(
                        partial(
                            onnxruntime.InferenceSession("model.onnx", settings).run,
                            None,
                            {"data": image},
                        )
                    )
                )
            ours, *theirs = seconds_each(repeated(partial(net.forward, data=image)), *runs)
            table.row(
                name,
                *scaled([ours, min(theirs)], 1e6),
                table.ratio("Speed-up", theirs, ours),
                share_of_limit(net, ours, False),
            )
    table.finish()
