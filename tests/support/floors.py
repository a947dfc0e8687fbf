"""The oldest versions that `pyproject.toml` allows, which running this file prints as requirements."""

import re
import tomllib
from pathlib import Path


def floors() -> list[str]:
    """Each dependency of the package and its users' extras, pinned to its floor if it has one."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = [
        each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed
    ]
    return [re.sub(r">=([^,]+).*", r"==\1", each) for each in project["dependencies"] + extras]


if __name__ == "__main__":
    print(*floors(), sep="\n")
