"""Draw docs/speed.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
COLOURS = {"H100": "#4f9a1f", "CPU": "#1f5fd6"}
ROW = re.compile(r"^\| \[(.+?)\]\(.+?\) \| (H100|CPU) \| (.+?) \| ([\d.]+)x \|", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text("utf-8"))
    figure = Figure((8, 0.9 + 0.3 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel="times as fast as the peer", ylim=(len(rows) - 0.4, -0.6))
    for device, colour in COLOURS.items():
        own = {place: row for place, row in enumerate(rows) if row[1] == device}
        bars = axes.barh(
            list(own), [float(row[3]) for row in own.values()], 0.7, color=colour, label=device
        )
        axes.bar_label(bars, [f"{row[3]}x {row[2]}" for row in own.values()], padding=4)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set_xlim(0, 1.5 * max(float(row[3]) for row in rows))
    axes.axvline(1, color="white", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "qcaffe"}):
        main()
