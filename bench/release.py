"""Release 0.1.0, taken from the repository's history and built, for benchmarks to measure against."""

import io
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.service import RunningService

COMMIT = "c08eb4f"
_ROOT = Path(__file__).parents[1]


@contextmanager
def built_release(kept: Path | None = None) -> Iterator[Path]:
    """Yield a folder in which the release is installed. One that is `kept` is built only once."""
    with TemporaryDirectory(prefix="kvindex-release-") as temporary:
        folder = (kept or Path(temporary, "installed")).absolute()
        if not (folder / "kvindex").exists():
            source = Path(temporary, "source")
            archive = subprocess.run(
                ["git", "-C", _ROOT, "archive", COMMIT], capture_output=True, check=False
            )
            if archive.returncode:
                sys.exit(
                    f"the release cannot be built, since this copy's git history lacks commit {COMMIT}. "
                    "Run this in a full clone, or deepen a shallow one with `git fetch --unshallow`"
                )
            with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
                files.extractall(source, filter="data")
            install = ["install", "--quiet", "--no-deps", "--target", str(folder), str(source)]
            subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        yield folder


def serve(release: Path | None, *flags: str) -> RunningService:
    """Start the release in that folder, or else this code. Both run on the same libraries."""
    if release is None:
        return RunningService(*flags)
    service = RunningService(*flags, environment={"PYTHONPATH": str(release), "PYTHONSAFEPATH": "1"})
    if str(release.resolve()) not in Path(f"/proc/{service.process.pid}/maps").read_text():
        service.close()
        sys.exit(f"the service that was started is not the release in {release}")
    return service
