"""qcaffe's layers as PyTorch modules, with channels in r|i|j|k blocks and sizes in reals.

    from caffe.nn import QuaternionConv2d

    layer = QuaternionConv2d(64, 128, 3, padding=1)

Net(prototxt) is any Caffe net as a module, with Caffe's channel order.
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError('caffe.nn needs PyTorch: pip install "qcaffe[torch]"', name="torch")

from caffe.nn.activation import FQReLU
from caffe.nn.attention import AxialAttention
from caffe.nn.convolution import (
    QuaternionConv1d,
    QuaternionConv2d,
    QuaternionConv3d,
    QuaternionConvTranspose1d,
    QuaternionConvTranspose2d,
    QuaternionConvTranspose3d,
)
from caffe.nn.linear import QuaternionLinear
from caffe.nn.net import Net, load_from_net
from caffe.nn.normalisation import QuaternionBatchNorm2d
from caffe.nn.orkis import QuaternionConv, QuaternionLinearAutograd, QuaternionTransposeConv
from caffe.nn.phm import PHMConv2d, PHMLinear
from caffe.nn.pooling import QuaternionMaxPool2d
from caffe.nn.recurrent import QuaternionGRU, QuaternionLSTM

__all__ = [
    "AxialAttention",
    "FQReLU",
    "Net",
    "PHMConv2d",
    "PHMLinear",
    "QuaternionBatchNorm2d",
    "QuaternionConv",
    "QuaternionConv1d",
    "QuaternionConv2d",
    "QuaternionConv3d",
    "QuaternionConvTranspose1d",
    "QuaternionConvTranspose2d",
    "QuaternionConvTranspose3d",
    "QuaternionGRU",
    "QuaternionLSTM",
    "QuaternionLinear",
    "QuaternionLinearAutograd",
    "QuaternionMaxPool2d",
    "QuaternionTransposeConv",
    "load_from_net",
]
