"""An auto-encoder that halves a picture's sides, and doubles them again."""

import caffe
from caffe import layers as L

WINDOW = {"kernel_size": 3, "pad": 1}


def build(algebra, loss, **_):
    is_real = algebra == "real"

    def product(kind, x, width, **settings):
        filler = {"type": "xavier" if is_real else "qxavier"}
        layer = getattr(L, kind if is_real else f"Quaternion{kind}")
        return layer(x, num_output=width, weight_filler=filler, **WINDOW, **settings)

    width = 16 if is_real else 8  # 8 quaternions have the weights of 16 reals
    net = caffe.NetSpec()
    net.noisy, net.clean = L.Data(batch_size=16, ntop=2)
    top = net.noisy if is_real else L.ToQuaternion(net.noisy)
    top = L.GELU(product("Convolution", top, width, stride=2))
    top = L.GELU(product("Convolution", top, width))
    top = product("Deconvolution", top, 3 if is_real else 1, stride=2, output_padding=1)
    net.restored = top if is_real else L.FromQuaternion(top)
    net.loss = getattr(L, loss)(net.restored, net.clean)
    net.psnr = L.PSNR(net.restored, net.clean, include={"phase": caffe.TEST})
    return net
