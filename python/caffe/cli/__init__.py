"""The `caffe` command."""

import sys
from collections.abc import Sequence
from pathlib import Path

from caffe._core import Error
from caffe.cli.arguments import parse
from caffe.engine import device
from caffe.engine.launch import launch, work_alone
from caffe.engine.plugins import load_plugin
from caffe.support.signals import putting_off_death
from caffe.training import workers


def _has_a_part(verb: str) -> bool:
    """Only training is divided. One worker runs any other verb, or one on each machine if that is
    what the verb is about."""
    if (own := launch()).count == 1 or verb == "train":
        return True
    if own.local_rank if verb in ("data", "check", "device_query") else own.rank:
        return False
    work_alone()
    device.use_cores(launch().cores)
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with putting_off_death(sys.exit):  # which unwinds, and so removes unfinished files
            options = parse(words := sys.argv[1:] if arguments is None else arguments)
            options.words = words
            if not _has_a_part(options.verb):
                return 0
            with workers.join().together():
                device.check_settings()
                for plugin in getattr(options, "plugin", ()):
                    load_plugin(plugin)
                options.run(options)
    except (Error, OSError) as error:
        workers.joined().report(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def companion() -> int:
    """Caffe's other programs are verbs too."""
    return main([Path(sys.argv[0]).name, *sys.argv[1:]])
