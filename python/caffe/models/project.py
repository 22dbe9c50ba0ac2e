"""A model's three prototxt files."""

from dataclasses import dataclass
from pathlib import Path

from caffe.proto import Message
from caffe.proto.files import to_text
from caffe.support.files import StrPath, write_all

_ABOUT_DEPLOY = """\
# This net takes images after the transform_param of train_test.prototxt. caffe predict, caffe
# export and caffe.load need neither file: they find the net and its transform in the weights.
"""


@dataclass
class Project:
    train_test: Message
    deploy: Message
    solver: Message

    def files(self) -> dict[str, str]:
        texts = {f"{name}.prototxt": to_text(message) for name, message in vars(self).items()}
        return texts | {"deploy.prototxt": _ABOUT_DEPLOY + texts["deploy.prototxt"]}

    def write(self, folder: StrPath, overwrite: bool = False) -> Path:
        """Write the files and return the solver's path. Other content is replaced only if asked."""
        contents = {Path(folder, name): text.encode() for name, text in self.files().items()}
        write_all(contents, overwrite)
        return Path(folder, "solver.prototxt")
