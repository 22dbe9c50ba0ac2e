"""Times Grad-CAM and DeepDream as users write them. BVLC Caffe's Python 3.6 runs it too."""

import json
import statistics
import sys
import time
from typing import Any

import numpy as np


def open_net(caffe: Any, prototxt: str) -> Any:
    """With made-up weights that keep the activations near 1."""
    net, random = caffe.Net(prototxt, caffe.TEST), np.random.RandomState(0)
    for name, blobs in net.params.items():
        for index, blob in enumerate(blobs):
            if blob.data.ndim > 1:
                blob.data[...] = random.normal(0, blob.data[0].size ** -0.5, blob.data.shape)
            else:
                blob.data[...] = (net.layer_dict[name].type, index) in _ONES
    net.blobs[net.inputs[0]].data[...] = random.rand(*net.blobs[net.inputs[0]].data.shape)
    return net


_ONES = (("BatchNorm", 1), ("BatchNorm", 2), ("Scale", 0))


def _maps(net: Any) -> Any:
    """The layers whose top is a map of pixels that no later layer overwrites."""
    last = {tops[0]: name for name, tops in net.top_names.items() if tops and "split" not in name}
    order = list(net.layer_dict)
    maps = [name for top, name in last.items() if min(net.blobs[top].data.shape[2:], default=0) > 1]
    return sorted(maps, key=order.index)


def grad_cam(net: Any, **options: bool) -> Any:
    features, scores = net.top_names[_maps(net)[-1]][0], list(net.layer_dict)[-2]
    image = net.blobs[net.inputs[0]].data.copy()

    def step() -> Any:
        net.blobs[net.inputs[0]].data[...] = image
        best = net.forward()[net.outputs[0]].argmax()
        seed = net.blobs[net.top_names[scores][0]].diff
        seed[...] = 0
        seed[0, best] = 1
        net.backward(start=scores, **options)
        weights = net.blobs[features].diff[0].mean((1, 2), keepdims=True)
        return np.maximum((weights * net.blobs[features].data[0]).sum(0), 0)

    return step


def deep_dream(net: Any, **options: bool) -> Any:
    maps = _maps(net)
    end = maps[len(maps) * 2 // 3]
    image, target = net.blobs[net.inputs[0]], net.blobs[net.top_names[end][0]]
    image.reshape(1, 3, 240, 320)
    image.data[...] = np.random.RandomState(0).rand(1, 3, 240, 320)

    def step() -> None:
        net.forward(end=end)
        target.diff[...] = target.data
        net.backward(start=end, **options)
        image.data[...] += 0.01 * image.diff / np.abs(image.diff).mean()

    return step


def _seconds(step: Any) -> float:
    times = []
    for _ in range(12):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


if __name__ == "__main__":
    import caffe

    loops = (("Grad-CAM", grad_cam), ("DeepDream", deep_dream))
    options = {"param_diffs": False} if sys.argv[2:] == ["--no-param-diffs"] else {}
    times = [(n, _seconds(loop(open_net(caffe, sys.argv[1]), **options))) for n, loop in loops]
    json.dump(times, sys.stdout)
