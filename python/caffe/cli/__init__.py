"""The `caffe` command."""

import sys
from collections.abc import Sequence

from caffe._core import Error
from caffe.cli.arguments import parse


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        options.run(options)
    except (Error, OSError) as error:
        print(f"caffe: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
