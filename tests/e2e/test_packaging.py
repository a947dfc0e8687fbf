"""The wheel, built from the files that the Dockerfile copies."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.recorded import ROOT


def install(folder, **environment):
    source, target = folder / "source", folder / "target"
    source.mkdir()
    for line in re.findall(r"^COPY (\w.*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        for name in line.split():
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so"))
            else:
                shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", source], env=os.environ | environment, check=True, capture_output=True
    )
    (wheel,) = (source / "dist").glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, wheel], check=True
    )
    return target


def run_from_another_project(folder, target, *arguments):
    project = folder / "project"
    project.mkdir(exist_ok=True)
    for name in ("app", "indexer", "tokenization"):
        (project / f"{name}.py").write_text(f"raise SystemExit('the wrong {name}')")
    # Without `site`, the editable install is out of sight, and its dependencies come from the path.
    path = os.pathsep.join([str(target), *(entry for entry in sys.path if entry.endswith("site-packages"))])
    command = [sys.executable, "-S", "-m", "kvindex", *arguments]
    environment = os.environ | {"PYTHONPATH": path, "KVINDEX_CORE": ""}
    return subprocess.check_output(command, cwd=project, env=environment, text=True)


@pytest.mark.parametrize(("environment", "core"), [({}, "compiled"), ({"CC": "/no/compiler"}, "python")])
def test_the_wheel_runs_the_demo_beside_another_projects_modules(tmp_path, environment, core):
    target = install(tmp_path, **environment)
    assert f"({core} core)" in run_from_another_project(tmp_path, target, "--version")
    assert len(list(target.rglob("*.lua"))) == len(list((ROOT / "indexer").rglob("*.lua")))
    page_files = [{path.name for path in (root / "app/dashboard").glob("*.*")} for root in (target, ROOT)]
    assert page_files[0] == page_files[1]
    assert "60 of 60 predictions" in run_from_another_project(
        tmp_path, target, "demo", "--port", "0", "--seconds", "0"
    )
