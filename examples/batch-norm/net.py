"""Three quaternion convolutions, each with the batch norm and the activation under study."""

import caffe
from caffe import layers as L


def build(norm, activation, classes, **_):
    net = caffe.NetSpec()
    net.data, net.label = L.Data(
        batch_size=100, transform_param={"mean_value": 120, "scale": 1 / 64}, ntop=2
    )
    top = L.ToQuaternion(net.data)
    for width in (8, 16, 32):
        top = L.QuaternionConvolution(
            top, num_output=width, kernel_size=3, pad=1, bias_term=norm == "none"
        )
        if norm == "real":
            top = L.Scale(L.BatchNorm(top, moving_average_fraction=0.9), bias_term=True)
        elif norm != "none":
            top = L.QuaternionBatchNorm(
                top, mode="WHITEN" if norm == "whitening" else "SHARED_VARIANCE"
            )
        top = L.QuaternionPooling(getattr(L, activation)(top), pool="AVE", kernel_size=2, stride=2)
    net.scores = L.QIP(top, num_output=classes, weight_filler={"type": "qxavier"})
    net.loss = L.SoftmaxWithLoss(net.scores, net.label)
    net.accuracy = L.Accuracy(net.scores, net.label, include={"phase": caffe.TEST})
    return net
