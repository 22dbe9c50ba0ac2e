"""Fail if a C++ file includes one from a folder above its own."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# From the top down. Folders in one row may not include each other.
ORDER = [
    ["src/python"],
    ["src/net"],
    ["src/runtime"],
    ["src/graph"],
    ["src/layers"],
    ["src/ops"],
    ["src/backend/cpu", "src/backend/cuda"],
    ["src/core"],
    ["include/caffe"],
    ["include/caffe/kernel"],
]
DEPTHS = {Path(folder): depth for depth, row in enumerate(ORDER) for folder in row}


def folder_of(path: Path) -> Path:
    for folder in path.parents:
        if folder in DEPTHS:
            return folder
    sys.exit(f"{path} is in no folder that {Path(__file__).name} knows")


def main() -> None:
    faults = []
    for file in sorted([*ROOT.glob("src/**/*.*"), *ROOT.glob("include/**/*.*")]):
        own = folder_of(file.relative_to(ROOT))
        for name in re.findall(r'#include "(.*)"', file.read_text()):
            other = folder_of(Path("include" if name.startswith("caffe/") else "src", name))
            if other != own and DEPTHS[other] <= DEPTHS[own]:
                faults.append(f"{file.relative_to(ROOT)} includes {name}, which is not below it")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
