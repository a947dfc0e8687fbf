"""Builds the compiled core. Without a C compiler the install goes on, and the plain twin runs."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

(core,) = cythonize(
    Extension(
        "indexer.core.compiled",
        ["indexer/core/compiled.pyx"],
        depends=sorted(str(path) for path in Path("indexer/core").glob("*.pxi")),
        extra_compile_args=["-O3", "-fno-strict-aliasing"],
    ),
    build_dir="build/cython",
)
core.optional = True
setup(ext_modules=[core])
