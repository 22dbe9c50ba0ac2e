"""The `caffe` command."""

import sys
from collections.abc import Sequence
from pathlib import Path

from caffe._core import Error
from caffe.cli.arguments import parse
from caffe.engine.plugins import load_plugin


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        for plugin in getattr(options, "plugin", ()):
            load_plugin(plugin)
        options.run(options)
    except (Error, OSError) as error:
        print(f"caffe: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def companion() -> int:
    """Caffe's other programs are verbs too."""
    return main([Path(sys.argv[0]).name, *sys.argv[1:]])
