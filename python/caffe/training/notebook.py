"""What training looks like in Jupyter: a bar, and learning curves that grow."""

import base64
import html
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from caffe.support.logs import only_warnings
from caffe.training.curves import Curves, picture
from caffe.training.monitor import Metrics

if TYPE_CHECKING:
    from caffe.training.solver import Solver

_BAR_SECONDS = 0.25
_DRAWING_SHARE = 0.05  # of the run's time


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _show(handle: Any, content: str) -> Any:
    bundle = {"text/html": content}
    if handle is None:
        return sys.modules["IPython"].display.display(bundle, raw=True, display_id=True)
    handle.update(bundle, raw=True)
    return handle


class _Display(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self._curves: Curves = defaultdict(dict)
        self._latest: dict[str, float] = {}
        self._bar, self._plot = _show(None, ""), _show(None, "")
        self._start = self._next_bar = time.perf_counter()
        self._next_plot = self._start + 2

    def add(self, net: str, iteration: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            if net != "train" and name != "lr":
                self._curves[net, name][iteration] = value
                if "[" not in name:
                    self._latest[name if net == "solver" else f"{net} {name}"] = value

    def trained(self, solver: "Solver", losses: Sequence[float]) -> None:
        super().trained(solver, losses)
        self.show(solver)

    def show(self, solver: "Solver", is_last: bool = False) -> None:
        now, total = time.perf_counter(), solver.param.max_iter
        if is_last or now > self._next_bar:
            words = [f"{solver.iter:,} of {total:,} iterations", f"{now - self._start:.0f} s"]
            words += [f"{name} {value:.4g}" for name, value in self._latest.items()]
            bar = f'<progress value="{solver.iter}" max="{total}"></progress>'
            _show(self._bar, f"{bar} {html.escape(', '.join(words))}")
            self._next_bar = now + _BAR_SECONDS
        if self._curves and (is_last or now > self._next_plot):
            content = base64.b64encode(picture({"": self._curves}, "png", dpi=80)).decode()
            _show(self._plot, f'<img alt="Learning curves" src="data:image/png;base64,{content}">')
            self._next_plot = now + (time.perf_counter() - now) / _DRAWING_SHARE


@contextmanager
def notebook_display(solver: "Solver") -> Iterator[None]:
    if not in_notebook():
        yield
        return
    solver.monitors.append(display := _Display())
    try:
        with only_warnings():
            yield
    finally:
        solver.monitors.remove(display)
        display.show(solver, is_last=True)
