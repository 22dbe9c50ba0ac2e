"""Runs a model in another runtime, in a process of its own, on requests from standard input.

It needs only NumPy and that runtime. Its arguments are the runtime's name and a thread count, and
the working directory has net.prototxt, net.caffemodel, net.onnx and inputs.npz.
"""

import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

Arrays = dict[str, Any]
Predict = Callable[[Arrays], Arrays]


def opencv(cv2: Any, threads: int) -> Predict:
    cv2.setNumThreads(threads)
    net = cv2.dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
    layers = net.getUnconnectedOutLayersNames()

    def predict(inputs: Arrays) -> Arrays:
        for name, values in inputs.items():
            net.setInput(values, name)
        return dict(zip(layers, net.forward(layers), strict=True))

    return predict


def onnxruntime(library: Any, threads: int) -> Predict:
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = library.InferenceSession("net.onnx", options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def openvino(library: Any, threads: int) -> Predict:
    core, settings = library.Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    model = core.read_model("net.onnx")
    model.reshape({name: values.shape for name, values in np.load("inputs.npz").items()})
    request = core.compile_model(
        model, "CPU", settings | {"INFERENCE_NUM_THREADS": threads}
    ).create_infer_request()

    def predict(inputs: Arrays) -> Arrays:
        results = request.infer(inputs, share_inputs=True, share_outputs=True)
        return {port.any_name: values for port, values in results.items()}

    return predict


def qcaffe(caffe: Any, threads: int) -> Predict:
    caffe.set_num_threads(threads)
    net = caffe.Net("net.prototxt", caffe.TEST, weights="net.caffemodel")
    return lambda inputs: dict(net.forward(**inputs))


RUNTIMES = {
    "qcaffe": ("caffe", qcaffe),
    "OpenCV": ("cv2", opencv),
    "ONNX Runtime": ("onnxruntime", onnxruntime),
    "OpenVINO": ("openvino", openvino),
}


def serve(runtime: str, threads: int) -> None:
    """Prints the seconds to import and then to give a first result, and answers each count."""
    inputs, (module, create) = dict(np.load("inputs.npz")), RUNTIMES[runtime]
    start = time.perf_counter()
    library = import_module(module)
    imported = time.perf_counter()
    outputs = (predict := create(library, threads))(inputs)
    times = imported - start, time.perf_counter() - imported
    np.savez(runtime, *outputs.values())
    print(*times, flush=True)
    for line in sys.stdin:
        for _ in range(int(line)):
            predict(inputs)
        print(flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
