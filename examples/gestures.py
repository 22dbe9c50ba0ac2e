"""Tells gestures apart by a sensor's orientations, with a quaternion LSTM.

Each recording starts from any orientation and has its own length. A gesture is a turn about one of
the sensor's axes, in one direction.
"""

import numpy as np

import caffe
from caffe import layers as L

STEPS, NAMES = 24, np.array(["roll+", "pitch+", "yaw+", "roll-", "pitch-", "yaw-"])


def record(count, random):
    """Unit quaternions of (count, STEPS, 4) that are zero after each length, and the gestures."""
    gestures, lengths = random.integers(6, size=count), random.integers(8, STEPS + 1, count)
    start = random.normal(size=(count, 1, 4))
    r, i, j, k = start.T
    turned = np.transpose([[-i, r, k, -j], [-j, -k, r, i], [-k, j, -i, r]])  # times i, j and k
    towards = turned[np.arange(count), :, :, gestures % 3]
    speeds = random.uniform(0.15, 0.3, count) * np.where(gestures < 3, 1, -1)
    angles = np.outer(speeds, np.arange(STEPS))[..., None]
    path = (np.cos(angles) * start + np.sin(angles) * towards) / np.linalg.norm(start, 2, 2, True)
    path += random.normal(0, 0.02, path.shape)
    return path * (np.arange(STEPS) < lengths[:, None])[..., None], lengths, NAMES[gestures]


net = caffe.NetSpec()
net.path = L.Input(shape={"dim": [32, STEPS, 4]})
net.length, net.gesture = L.Input(shape={"dim": [32]}, ntop=2)
net.state = L.QuaternionLSTM(
    net.path, net.length, num_output=8, bidirectional=True, output="LAST_STEP"
)
net.scores = L.QIP(net.state, num_output=len(NAMES))
net.loss = L.SoftmaxWithLoss(net.scores, net.gesture)
net.accuracy = L.Accuracy(net.scores, net.gesture)

random = np.random.default_rng(0)
caffe.fit(net, *record(2000, random), epochs=10, base_lr=0.01, type="Adam").save(
    "gestures.caffemodel"
)

model = caffe.load("gestures.caffemodel")
paths, lengths, truth = record(500, random)
guesses = np.array(model.classes)[model.predict(paths, lengths).argmax(1)]
print(f"Accuracy on new recordings: {np.mean(guesses == truth):.3f}")
