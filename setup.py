"""Builds the kernels, and installs the three source folders as one package."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

KERNELS = Path("beam_tfrecord/_kernels")
NO_COMPILER = """
beam-tfrecord could not compile its kernels: {error}
It needs a C compiler (GCC or Clang) and Python's headers. Install them and try again:
  Debian, Ubuntu:  apt-get install build-essential python3-dev
  Fedora:          dnf install gcc python3-devel
  macOS:           xcode-select --install
"""


class BuildKernels(build_ext):
    def run(self) -> None:
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError, FileNotFoundError) as error:
            raise SystemExit(NO_COMPILER.format(error=error)) from None


extensions = [
    Extension(
        f"beam_tfrecord._kernels.{source.stem}",
        [str(source)],
        include_dirs=[str(KERNELS)],
        depends=[str(header) for header in sorted(KERNELS.glob("*.h"))],
        extra_compile_args=["-O3"],
    )
    for source in sorted(KERNELS.glob("*.pyx"))
]

# `transforms` and `pipelines` lie beside `beam_tfrecord` here, and are installed inside it.
package_folders = {
    ".".join((*parent, *marker.parent.parts)): marker.parent.as_posix()
    for top, parent in [
        ("beam_tfrecord", ()),
        ("transforms", ("beam_tfrecord",)),
        ("pipelines", ("beam_tfrecord",)),
    ]
    for marker in sorted(Path(top).rglob("__init__.py"))
}

setup(
    packages=list(package_folders),
    package_dir=package_folders,
    package_data={"": ["py.typed", "*.pyi"]},
    include_package_data=False,
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "cdivision": True},
    ),
    cmdclass={"build_ext": BuildKernels},
)
