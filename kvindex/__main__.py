"""The `kvindex` command, and `python -m kvindex`."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _import_own_packages() -> None:
    """The current folder and PYTHONPATH are searched first, and often hold an `app` of their own."""
    beside_us = [str(Path(__file__).parent.parent)]
    for name in ("indexer", "tokenization", "app"):
        spec = PathFinder.find_spec(name, beside_us)
        if name not in sys.modules and spec and spec.loader:
            sys.modules[name] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])


def main() -> None:
    _import_own_packages()
    from app.cli import run

    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
