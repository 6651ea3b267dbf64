"""Compiles the preloaded library. It needs no MPI, neither headers nor libraries."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from preload import generate

SOURCES = Path(__file__).parent
LIBRARY = SOURCES.parent / "distprof_launcher/libdistprof.so"

FLAGS = [
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-fPIC", "-shared", "-fvisibility=hidden"),
    *("-fno-strict-aliasing", "-fno-stack-protector", "-U_FORTIFY_SOURCE"),
    # No library is named, and so no symbol version: it loads under any libc that the
    # application brings, also if `cc` is a wrapper that would link MPI into everything.
    *("-nostdlib", "-Wl,--as-needed"),
]


def compile_library(target: Path = LIBRARY, compiler: str | None = None, *flags: str) -> None:
    compiler = compiler or os.environ.get("CC") or shutil.which("gcc") or shutil.which("cc")
    if not compiler:
        raise SystemExit("distprof needs a C compiler to install; load one, or name it in CC")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "layout.h").write_text("\n".join(generate.layout()) + "\n")
        Path(folder, "wrappers.h").write_text("\n".join(generate.wrappers()) + "\n")
        Path(folder, "versions").write_text(generate.VERSION_SCRIPT)
        command = [*shlex.split(compiler), *FLAGS, *flags, f"-I{folder}", f"{SOURCES}/library.c"]
        command += [f"-Wl,--version-script={folder}/versions", "-lgcc", "-o", str(target)]
        subprocess.run(command, check=True)
