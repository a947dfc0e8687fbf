"""Builds the one package, with its compiled core. Without a C compiler the plain twin runs."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

(core,) = cythonize(
    Extension(
        "kvindex.indexer.core.compiled",
        ["indexer/core/compiled.pyx"],
        depends=sorted(str(path) for path in Path("indexer/core").glob("*.pxi")),
        extra_compile_args=["-O3", "-fno-strict-aliasing"],
    ),
    build_dir="build/cython",
)
core.optional = True

# The folders stay at the top of the repo, and are installed inside `kvindex`. The links in `kvindex/` do the
# same for type checkers and editors, but an sdist, or a checkout on Windows, may have lost them.
FOLDERS = "app", "indexer", "tokenization"
inside = [name for name in find_packages() if name.partition(".")[0] in FOLDERS]
setup(
    ext_modules=[core],
    packages=["kvindex", *(f"kvindex.{name}" for name in inside)],
    package_dir={"kvindex": "kvindex"} | {f"kvindex.{name}": name for name in FOLDERS},
)
