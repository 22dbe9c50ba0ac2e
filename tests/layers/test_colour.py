"""Images in and out: output padding, FromQuaternion, L1Loss, PSNR and IoU."""

import numpy as np
import pytest

import caffe
from sequence_reference import assert_follows, left_matrix, net_of, randomise
from support import single_layer


@pytest.mark.parametrize("kind", ["Deconvolution", "QuaternionDeconvolution"])
@pytest.mark.parametrize(("stride", "dilation", "pad", "extra"), [
    (2, 1, 1, [1, 1]), (3, 1, 0, [2, 0]), (1, 3, 0, [1, 2]), (2, 3, 2, [2, 1]),
])  # fmt: skip
def test_output_padding(kind, stride, dilation, pad, extra, tolerance, plan, rng):
    arrays, outputs = [rng.normal(size=(2, 8, 3, 4))], 12 if kind == "Deconvolution" else 3
    window = {"kernel_size": 3, "stride": stride, "dilation": dilation, "pad": pad}
    randomise(net := net_of(kind, arrays, num_output=outputs, output_padding=extra, **window), rng)

    def define(arrays, blobs):
        sizes = (np.array([3, 4]) - 1) * stride + 2 * dilation + 1 + extra
        y = np.zeros((2, 12, *sizes)) + blobs[1][:, None, None]
        for i, j in np.ndindex(3, 3):
            w = blobs[0][..., i, j]
            w = w.T if outputs == 12 else left_matrix(np.hstack(w.reshape(2, 3, 4)))
            reached = y[..., i * dilation :: stride, j * dilation :: stride]
            reached[..., :3, :4] += np.einsum("oc,nchw->nohw", w, arrays[0])
        return [y[..., pad : sizes[0] - pad, pad : sizes[1] - pad]]

    assert_follows(net, arrays, define, rng, tolerance)


@pytest.mark.parametrize(("kind", "message"), [
    ("Convolution", "output_padding is for Deconvolution"),
    ("Deconvolution", "must be less than the stride"),
])  # fmt: skip
def test_output_padding_is_refused(kind, message):
    with pytest.raises(caffe.Error, match=message):
        single_layer(kind, (1, 1, 4, 4), num_output=1, kernel_size=2, stride=2, output_padding=2)
