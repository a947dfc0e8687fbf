"""kvindex installed from a wheel, an sdist and a git URL, and run from another project's folder."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.recorded import ROOT

FOLDERS = "app", "indexer", "tokenization"
OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "KVINDEX_CORE")}


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=OUTSIDE | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(*arguments, cwd, **variables):
    return run(sys.executable, "-m", "pip", "--quiet", *arguments, cwd=cwd, **variables)


def copy_of_checkout(folder, *paths):
    """Copies what git does not ignore, with edits that are not committed yet. Links stay links."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *paths, cwd=ROOT)
    for name in filter(None, listing.split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = copy_of_checkout(tmp_path_factory.mktemp("checkout"))
    author = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], [*author, "commit", "--no-verify", "--message=all"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sdist(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", f"--outdir={folder}", checkout, cwd=folder)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It is built from only the files that the Dockerfile copies."""
    lines = re.findall(r"^COPY (\w.*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    folder = copy_of_checkout(tmp_path_factory.mktemp("docker"), *" ".join(lines).split())
    pip("wheel", "--no-deps", "--wheel-dir=wheels", ".", cwd=folder)
    (path,) = (folder / "wheels").iterdir()
    return path


class Project:
    """A user's project, with kvindex in its environment and modules that are named like our folders."""

    def __init__(self, folder, source, *, fetches_dependencies=False, **variables):
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
        # A wheel in pip's cache would stand in for the build that is tested.
        flags = ["--no-compile", *["--no-deps", "--no-cache-dir"] * (not fetches_dependencies)]
        pip(f"--python={self.python}", "install", *flags, source, cwd=folder, **variables)
        (self.site,) = folder.glob("venv/lib/*/site-packages")
        if not fetches_dependencies:  # A folder that a .pth file names has its own .pth files ignored.
            (self.site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        for name in FOLDERS:
            (folder / f"{name}.py").write_text(f"OWNER = 'the project, in {name}'\n")

    def kvindex(self, *arguments):
        return run(self.python.with_name("kvindex"), *arguments, cwd=self.folder)

    def run_python(self, *arguments):
        return run(self.python, *arguments, cwd=self.folder)


@pytest.fixture(scope="module", params=["wheel", "sdist", "git"])
def project(request, tmp_path_factory):
    way = request.param
    source = (
        f"git+file://{request.getfixturevalue('checkout')}" if way == "git" else request.getfixturevalue(way)
    )
    return Project(tmp_path_factory.mktemp("project"), source, fetches_dependencies=way == "wheel")


def test_the_command_has_the_compiled_core(project):
    assert project.kvindex("--version").endswith("(compiled core)\n")


def test_the_demo_runs_beside_the_projects_modules(project):
    assert "60 of 60 predictions" in project.run_python("-m", "kvindex", "demo", "--port=0", "--seconds=0")


def test_the_library_and_the_projects_modules_both_work(project):
    program = (ROOT / "examples" / "embedded_index.py").read_text()
    program += "".join(f"import {name}; print({name}.OWNER)\n" for name in FOLDERS)
    (project.folder / "main.py").write_text(program)
    assert project.run_python("main.py").splitlines() == [
        "pod-a holds 32 of 40 tokens",
        "pod-b holds 16 of 40 tokens",
        *(f"the project, in {name}" for name in FOLDERS),
    ]


def test_every_module_and_data_file_is_installed(project, checkout):
    def files_in(folder):
        paths = (
            Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names
        )
        return {
            path.relative_to(folder) for path in paths if path.suffix not in (".pyc", ".pyx", ".pxi", ".so")
        }

    assert files_in(project.site / "kvindex") == files_in(checkout / "kvindex")


def test_the_wheel_holds_only_kvindex(wheel):
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.partition("/")[0] for name in archive.namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"kvindex"}


def test_without_a_compiler_the_plain_core_runs(sdist, tmp_path):
    project = Project(tmp_path, sdist, CC="/no/compiler")
    assert project.kvindex("--version").endswith("(python core)\n")
    assert "60 of 60 predictions" in project.kvindex("demo", "--port=0", "--seconds=0")
