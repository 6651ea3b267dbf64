"""Namespace, mount and process plumbing for both rigs."""

import argparse
import ctypes
import os
import shutil
import signal
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

CLONE_NEWTIME = 0x00000080
CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MNT_DETACH = 2
PR_SET_PDEATHSIG = 1

RIG_FAILED = 125  # exit status when the rig itself fails, as for env(1)

_libc = ctypes.CDLL(None, use_errno=True)


class RigError(Exception):
    """The rig could not be set up."""


@contextmanager
def rig_errors() -> Iterator[None]:
    """Turn a set-up failure into a message and exit status 125."""
    try:
        yield
    except (RigError, OSError) as error:
        print(f"{Path(sys.argv[0]).name}: {error}", file=sys.stderr)
        sys.exit(RIG_FAILED)


def parse_command_line(
    parser: argparse.ArgumentParser,
) -> tuple[argparse.Namespace, list[str]]:
    """Split `OPTIONS -- COMMAND...`, leaving any later `--` to COMMAND."""
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    options, command = parser.parse_args(words[:split]), words[split + 1 :]
    if not command:
        parser.error("expected -- COMMAND")
    return options, command


def require(*programs: str) -> None:
    if missing := [name for name in programs if not shutil.which(name)]:
        raise RigError(f"not installed: {', '.join(missing)} (see README.md)")


def run(*argv: str | Path, cwd: Path | None = None) -> str:
    """Run a set-up command and return its output, which is shown only on failure."""
    done = subprocess.run(
        argv,
        cwd=cwd,
        env=os.environ | {"LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        shown = " ".join(map(str, argv))
        raise RigError(f"failed: {shown}\n{done.stdout}{done.stderr}")
    return done.stdout


def execute(command: list[str]) -> NoReturn:
    """Become `command`, or exit with the status that a shell would give."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _check(result: int, action: str) -> None:
    if result:
        raise RigError(f"cannot {action}: {os.strerror(ctypes.get_errno())}")


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "create namespaces (the rig needs root)")
    if flags & CLONE_NEWNS:  # keep our mounts from propagating to the host
        mount("none", "/", flags=MS_REC | MS_PRIVATE)


def die_with_parent() -> None:
    _check(_libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)), "prctl")


def mount(source: str | Path, target: str | Path, options: str = "", flags: int = 0) -> None:
    """Mount a new file system of type `source`, unless `flags` say otherwise."""
    what, where, data = map(os.fsencode, (source, target, options))
    result = _libc.mount(what, where, what, ctypes.c_ulong(flags), data or None)
    _check(result, f"mount {source} on {target}")


def bind(source: str | Path, target: str | Path) -> None:
    mount(source, target, flags=MS_BIND | MS_REC)


def unmount(target: str) -> None:
    _check(_libc.umount2(target.encode(), MNT_DETACH), f"unmount {target}")


def make_extensible(folder: Path, hide: set[str]) -> None:
    """Cover `folder` with a tmpfs that shows the same entries, less `hide`."""
    covered = os.open(folder, os.O_PATH)  # still leads to the original afterwards
    mount("tmpfs", folder, "mode=755")
    for old in Path(f"/proc/self/fd/{covered}").iterdir():
        if old.name in hide:
            continue
        new, info = folder / old.name, old.lstat()
        if old.is_symlink():
            new.symlink_to(old.readlink())
        elif old.is_char_device() or old.is_block_device():
            # Copied, because a bind-mounted /dev/ptmx cannot find /dev/pts.
            os.mknod(new, info.st_mode, info.st_rdev)
            os.chown(new, info.st_uid, info.st_gid)
            new.chmod(stat.S_IMODE(info.st_mode))
        else:
            (new.mkdir if old.is_dir() else new.touch)()
            bind(old, new)
    os.close(covered)
