"""Sets up .venv with an editable build of this checkout. Uses only the standard library."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ROOT / ".venv" / "bin"
BUILD = ROOT / "build" / "editable"


def run(*command: object) -> None:
    """Run a command in the checkout, with .venv's programs first, and exit if it fails."""
    environment = os.environ | {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen([str(word) for word in command], cwd=ROOT, env=environment) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:
                continue  # the command gets it too, and decides
    if process.returncode:
        sys.exit(process.returncode)


def pip_install(programs: Path = PROGRAMS) -> list[str]:
    """The start of the command, for an environment that this creates if need be."""
    if not (programs / "pip").exists():
        venv.create(programs.parent, with_pip=True)
    python = str(programs / "python")
    return [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]


def install(
    extras: list[str], *cmake_options: str, programs: Path = PROGRAMS, build: Path = BUILD
) -> None:
    pip = pip_install(programs)
    print(
        f"Building qcaffe in {programs.parent.relative_to(ROOT)} (a few minutes the first time)",
        flush=True,
    )
    # Build tools that stay in place let later builds reuse the objects.
    run(*pip, "scikit-build-core", "nanobind", "cmake", "ninja")
    settings = [f"-Cbuild-dir={build}", *(f"-Ccmake.define.{option}" for option in cmake_options)]
    run(*pip, "--no-build-isolation", *settings, "-e", f".[{','.join(extras)}]" if extras else ".")
