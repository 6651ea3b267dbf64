"""Unpack Debian's AMD SMI packages into the cache, laid out like a ROCm install."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import linux
from linux import RigError, run

SUITES = {"new": "sid", "old": "trixie"}
LIBDIR = "usr/lib/x86_64-linux-gnu"
RUNTIME = ["libc6", "libgcc-s1", "libstdc++6"]
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
FAKEDRM = Path(__file__).with_name("fakedrm.c")


def fetch(version: str) -> Path:
    """Return the cache folder for "new" or "old", building it on first use."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = home.resolve() / "distprof-rigs"
    # Editing the recipe gives a new folder, so a stale build is never used.
    recipe = hashlib.sha256(Path(__file__).read_bytes() + FAKEDRM.read_bytes())
    install = cache / f"amdsmi-{version}-{recipe.hexdigest()[:8]}"
    if install.exists():
        return install
    linux.require("apt-get", "gcc", "patchelf")
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{version}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not install.exists():  # another rig may have built it while we waited
            print(f"fetching AMD SMI from Debian {SUITES[version]}", file=sys.stderr)
            work = cache / f"{version}.partial"
            shutil.rmtree(work, ignore_errors=True)
            _download(SUITES[version], work)
            _lay_out(work / "unpacked", work / "install")
            (work / "install").rename(install)
            shutil.rmtree(work)
    return install


def activate(install: Path) -> Path:
    """Make the library loadable in this (private) mount namespace; return ROCM_PATH."""
    rocm = install / "rocm"
    if _load_problems(rocm):
        # The host's C or C++ runtime is too old: lay the suite's own over it.
        with chdir(install):  # a relative path needs no escaping in mount options
            linux.mount("overlay", f"/{LIBDIR}", f"lowerdir=runtime:/{LIBDIR}")
        if problems := _load_problems(rocm):
            raise RigError(f"libamd_smi cannot be loaded:\n{problems}")
    return rocm


def _load_problems(rocm: Path) -> str:
    """Return the dynamic loader's complaints about the library, if any."""
    argv = ["/lib64/ld-linux-x86-64.so.2", "--list", str(rocm / "lib/libamd_smi.so")]
    return subprocess.run(argv, capture_output=True, text=True, check=False).stderr


def _mirror() -> str:
    """Return the Debian mirror that this machine's apt uses."""
    fields = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    # --no-release-info also works where `apt-get update` has never been run.
    targets = run("apt-get", "indextargets", "--no-release-info", "--format", fields)
    for line in targets.splitlines():
        uri, *rest = line.split()
        if rest[-1:] == ["main"] and rest[0] in ("bookworm", "trixie", "stable"):
            return uri
    raise RigError("found no Debian 12 or 13 mirror in this machine's apt sources")


def _download(suite: str, work: Path) -> None:
    """Unpack the packages under work/unpacked; the system's apt state is not used."""
    for folder in ("lists/partial", "cache", "debs", "unpacked"):
        (work / folder).mkdir(parents=True)
    source = f"deb [signed-by={KEYRING}] {_mirror()} {suite} main\n"
    (work / "sources.list").write_text(source)
    (work / "status").touch()
    # Keep the machine's proxy settings, but not its hooks, which write to /var.
    (work / "apt.conf").write_text("#clear APT::Update;\n")
    settings = {
        "Dir::Etc::sourcelist": work / "sources.list",
        "Dir::Etc::sourceparts": "-",
        "Dir::State::lists": work / "lists",
        "Dir::State::status": work / "status",
        "Dir::Cache": work / "cache",
        "Dir::Cache::pkgcache": "pkgcache.bin",
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
        "APT::Default-Release": "",
        "DPkg::Lock::Timeout": 900,
    }
    apt = [f"-c={work}/apt.conf", *(f"-o{k}={v}" for k, v in settings.items())]
    run("apt-get", *apt, "update", "--error-on=any")

    def needs(package: str) -> list[str]:
        return re.findall(r"Depends: (lib\S+)", run("apt-cache", *apt, "depends", package))

    # The library's package name follows its soname, which moves in sid.
    (library,) = re.findall(r"^libamd-smi\d+$", "\n".join(needs("libamd-smi-dev")), re.MULTILINE)
    others = [name for name in needs(library) if not name.startswith("libdrm")]
    packages = {"amd-smi", "libdrm-dev", library, *others, *RUNTIME}
    run("apt-get", *apt, "download", *packages, cwd=work / "debs")
    for deb in (work / "debs").iterdir():
        part = "runtime" if deb.name.split("_")[0] in RUNTIME else "smi"
        run("dpkg-deb", "--extract", deb, work / "unpacked" / part)


def _lay_out(unpacked: Path, install: Path) -> None:
    """Create install/rocm (the ROCM_PATH) and install/runtime."""
    smi, lib = unpacked / "smi", install / "rocm/lib"
    shutil.copytree(smi / "usr/share/amd_smi", install / "rocm/share/amd_smi")
    (unpacked / "runtime" / LIBDIR).rename(install / "runtime")
    lib.mkdir()
    for file in (smi / LIBDIR).glob("*.so.*"):
        if not file.name.startswith("libdrm"):
            file.rename(lib / file.name)

    # The library finds its dependencies beside itself. That needs no
    # LD_LIBRARY_PATH, and other programs keep the real libdrm.
    (library,) = {file.resolve() for file in lib.glob("libamd_smi.so.*")}
    run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN", library)
    (lib / "libamd_smi.so").symlink_to(library.name)
    (lib / "x86_64-linux-gnu").symlink_to(".")  # where Debian's old wrapper looks

    headers = [f"-I{smi}/usr/include", f"-I{smi}/usr/include/libdrm"]
    run("gcc", "-shared", "-fPIC", *headers, FAKEDRM, "-o", lib / "libfakedrm.so")
    for name in ("libdrm.so.2", "libdrm_amdgpu.so", "libdrm_amdgpu.so.1"):
        (lib / name).symlink_to("libfakedrm.so")
