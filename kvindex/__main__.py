"""The `kvindex` command, and `python -m kvindex`."""

import sys

from kvindex.app.cli.main import run


def main() -> None:
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
