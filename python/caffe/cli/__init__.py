"""The `caffe` command."""

import sys
from collections.abc import Sequence
from pathlib import Path

from caffe._core import Error
from caffe.cli.arguments import parse
from caffe.engine.device import check_settings
from caffe.engine.plugins import load_plugin
from caffe.support.logs import LogStream
from caffe.support.signals import putting_off_death


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with putting_off_death(sys.exit):  # which unwinds, and so removes unfinished files
            options = parse(sys.argv[1:] if arguments is None else arguments)
            check_settings()
            for plugin in getattr(options, "plugin", ()):
                load_plugin(plugin)
            options.run(options)
    except (Error, OSError) as error:
        LogStream().write(f"caffe: {error}\n")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def companion() -> int:
    """Caffe's other programs are verbs too."""
    return main([Path(sys.argv[0]).name, *sys.argv[1:]])
