"""Prints requirements from pyproject.toml, so that images can install them before the source.

Each argument is an extra, `build` (the build system's) or `torch` (the tested release).
"""

import sys
import tomllib
from pathlib import Path


def main(names: list[str]) -> None:
    pyproject = tomllib.loads(Path("pyproject.toml").read_text())
    project = pyproject["project"]
    extras = project["optional-dependencies"]
    groups = {name: project["dependencies"] + extra for name, extra in extras.items()}
    groups["build"] = pyproject["build-system"]["requires"]
    groups["torch"] = [line for line in extras["cuda"] if line.startswith("torch==")]
    lines = {line for name in names for line in groups[name]}
    print(*sorted(line for line in lines if not line.startswith("specdecode[")), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
