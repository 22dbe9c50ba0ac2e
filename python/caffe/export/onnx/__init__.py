"""One ONNX file of standard operators, compared with the net that it came from."""

from caffe.export.deployed import Deployed
from caffe.export.onnx.comparison import compare
from caffe.export.onnx.model import Model, require_exports
from caffe.export.onnx.open_sizes import OpenSizes


def files(net: Deployed, fixed_size: bool, check: bool) -> dict[str, bytes]:
    require_exports(net)
    sizes = OpenSizes(net, only_batch=fixed_size)
    model = Model(net, sizes)
    content = model.serialised()
    if check:
        compare(net, model, content, sizes.examples())
    return {".onnx": content}
