import sys
from pathlib import Path

from gpu_check import Stage, run_stages


def python(name, code, seconds=60):
    return Stage(name, seconds, [sys.executable, "-c", code])


def test_no_stage_stops_the_next():
    summary = Path("out/summary.txt").absolute()
    stages = [
        python("fails", "print('why'); exit(3)"),
        python("hangs", "import time; print('so far'); time.sleep(600)", 2),
        Stage("missing", 60, ["no-such-program"]),
        python("last", f"print(open('{summary}').read().count(' s)'))"),
    ]
    assert not run_stages(stages, Path("out"), 600)
    lines = summary.read_text().splitlines()
    starts = ["fails: failed with status 3", "hangs: stopped", "missing: not run", "last: passed"]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts
    logs = [Path(f"out/{name}.log").read_text() for name in ("fails", "hangs", "last")]
    assert logs == ["why\n", "so far\n", "3\n"]


def test_a_stage_is_skipped_when_the_time_is_spent():
    assert not run_stages([python("late", "pass")], Path("out"), 0)
    assert "for want of time" in Path("out/summary.txt").read_text()
