"""kvindex installed from a wheel, an sdist and a git URL, beside an engine and on its oldest dependencies."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.floors import floors
from tests.support.recorded import ROOT

OUR_SITE = sysconfig.get_path("purelib")
FOLDERS = "app", "indexer", "tokenization"
OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "KVINDEX_CORE")}
BUILD_AFRESH = "--no-deps", "--no-cache-dir", "--ignore-installed"
"""A wheel in pip's cache, or the kvindex that is running, would stand in for the build that is tested."""
ENGINES_PACKAGES = [
    *("transformers==5.19.0", "tokenizers==0.23.2", "uvicorn==0.51.0"),  # SGLang 1.0.1
    "fastapi==0.136.3",  # vLLM 0.36
    *("grpcio==1.78.0", "numpy==2.2.6", "prometheus-client==0.24.1", "protobuf==6.33.6"),  # LMCache 0.5.7
]
"""The tightest bounds that engines put on packages which we use too."""
ON_THE_FLOORS = """
    unit/tokenization/test_library.py
    unit/tokenization/test_loading.py
    integration/tokenization/test_hub.py::test_a_first_load_takes_no_weights_and_a_later_one_follows_the_revision
    integration/tokenization/test_hub.py::test_a_refusal_is_explained_and_the_hub_is_left_alone
    integration/tokenization/test_llmd_sidecar.py
    integration/test_certificates.py
    integration/test_clients.py
    integration/test_connection.py
    integration/test_description.py
    integration/test_http_api.py
    integration/test_llmd_api.py
    integration/test_monitoring.py
    integration/test_redis_permissions.py
    integration/test_serve_record.py
    integration/test_stopping.py::test_a_replica_that_drains_is_not_ready_but_serves_and_then_saves
    integration/test_tracing.py
    integration/test_zmq_transport.py
    e2e/test_kubernetes.py::test_the_service_scores_a_pod_from_its_start_to_its_successor
    e2e/test_renders.py::test_none_is_refused_or_wrong_and_exact_and_nearly_all_have_the_engines_ids[True]
"""
"""Tests that between them use each dependency, and run a second time on its oldest version."""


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

    def __init__(self, folder, borrowed_site=OUR_SITE):
        """It sees the packages in `borrowed_site` too, but not that folder's .pth files."""
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
        (self.site,) = folder.glob("venv/lib/*/site-packages")
        if borrowed_site:
            (self.site / "dependencies.pth").write_text(str(borrowed_site))
        for name in FOLDERS:
            (folder / f"{name}.py").write_text(f"OWNER = 'the project, in {name}'\n")

    def install(self, *requirements, **variables):
        pip(f"--python={self.python}", "install", "--no-compile", *requirements, cwd=self.folder, **variables)
        return self

    def versions(self):
        listing = run(
            sys.executable, "-m", "pip", f"--python={self.python}", "list", "--format=freeze", cwd=self.folder
        )
        return {Requirement(line) for line in listing.splitlines()}

    def kvindex(self, *arguments):
        return run(self.python.with_name("kvindex"), *arguments, cwd=self.folder)

    def run_python(self, *arguments):
        return run(self.python, *arguments, cwd=self.folder)


@pytest.fixture(scope="module")
def beside_an_engine(wheel, tmp_path_factory):
    """It borrows nothing, so pip fetches the rest of our dependencies."""
    project = Project(tmp_path_factory.mktemp("engine"), None).install(*ENGINES_PACKAGES)
    project.versions_before = project.versions()
    return project.install(wheel)


@pytest.fixture(scope="module")
def on_the_floors(wheel, tmp_path_factory):
    sites = list(ROOT.glob(".venv/oldest/lib/*/site-packages"))
    assert sites, "the environment of the oldest versions is missing; `make test` sets it up"
    return Project(tmp_path_factory.mktemp("floors"), *sites).install("--no-index", f"{wheel}[otel,tiktoken]")


@pytest.fixture(scope="module", params=["wheel", "sdist", "git"])
def project(request, tmp_path_factory):
    if (way := request.param) == "wheel":
        return request.getfixturevalue("beside_an_engine")
    source = (
        f"git+file://{request.getfixturevalue('checkout')}" if way == "git" else request.getfixturevalue(way)
    )
    return Project(tmp_path_factory.mktemp("project")).install(*BUILD_AFRESH, source)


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
    project = Project(tmp_path).install(*BUILD_AFRESH, sdist, CC="/no/compiler")
    assert project.kvindex("--version").endswith("(python core)\n")
    assert "60 of 60 predictions" in project.kvindex("demo", "--port=0", "--seconds=0")


def test_installing_beside_an_engine_changes_none_of_its_packages(beside_an_engine):
    assert beside_an_engine.versions_before - beside_an_engine.versions() == set()


def test_transformers_then_works_in_one_process_with_kvindex_and_gives_the_same_ids(
    beside_an_engine, smol_folder
):
    program = textwrap.dedent("""
        import pathlib, sys, transformers
        from kvindex.tokenization.backend import ModelSpec
        from kvindex.tokenization.apis.fields import TextRequest
        from kvindex.tokenization.segments import SegmentCache
        from kvindex.tokenization.tokenizer import ModelTokenizer
        folder, text = pathlib.Path(sys.argv[1]), "<|im_start|>It's größer, 2026"
        print(transformers.AutoTokenizer.from_pretrained(folder).encode(text))
        ours = ModelTokenizer(folder, ModelSpec("m"), SegmentCache(0))
        print(ours.encode(TextRequest(prompt=text)).tolist())
    """)
    theirs, ours = beside_an_engine.run_python("-c", program, smol_folder).splitlines()
    assert ours == theirs


def test_each_line_of_tokenizers_gives_the_same_ids_and_fingerprints(beside_an_engine, on_the_floors):
    newest, engines, oldest = (
        run(python, "-m", "tests.support.token_digests", cwd=ROOT).splitlines()
        for python in (sys.executable, beside_an_engine.python, on_the_floors.python)
    )
    assert len(newest) > 30
    assert engines == newest
    assert oldest == newest


def test_the_oldest_environment_has_each_floor(on_the_floors):
    assert {
        Requirement(re.sub(r"\[.*]", "", each)) for each in floors() if "==" in each
    } - on_the_floors.versions() == set()


def test_part_of_the_suite_passes_on_the_floors(on_the_floors):
    paths = [f"tests/{path}" for path in ON_THE_FLOORS.split()]
    run(on_the_floors.python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths, cwd=ROOT)
