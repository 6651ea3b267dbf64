"""The state that the launcher gave this process, which the application must get unchanged."""

import _signal
import os

from distprof.contract.errors import UserError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_IGNORED_BY_PYTHON = (_signal.SIGPIPE, _signal.SIGXFSZ)


class Inheritance:
    def __init__(self, arguments: list[str]) -> None:
        """Read the pipe that the `distprof` script names as the first argument."""
        if not arguments or not arguments[0].startswith("/dev/fd/"):
            raise UserError("this is only half of a command; run distprof")
        with open(int(arguments[0].rpartition("/")[2]), "rb") as pipe:
            status, *self.entries = pipe.read().split(b"\0")[:-1]
        try:  # noqa: SIM105 - contextlib is slow to import
            os.waitpid(int(_field(status, b"Pid")), 0)  # the writer is no child of the application
        except ChildProcessError:
            pass
        self.environment = {
            name: value for name, _, value in (os.fsdecode(e).partition("=") for e in self.entries)
        }
        self._ignored = int(_field(status, b"SigIgn"), 16)
        if _signal.getsignal(_signal.SIGCHLD) == _signal.SIG_IGN:  # a subshell catches this one
            self._ignored |= 1 << _signal.SIGCHLD - 1
        self._blocked = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        self.descriptors = [fd for fd in map(int, os.listdir("/proc/self/fd")) if _inherited(fd)]

    def restore_signals(self) -> None:
        for number in (*_IGNORED_BY_PYTHON, _signal.SIGCHLD):
            ignored = self._ignored >> (number - 1) & 1
            _signal.signal(number, _signal.SIG_IGN if ignored else _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self._blocked)

    def entries_with(self, changes: "Mapping[str, str | None]") -> list[bytes]:
        """None removes a variable."""
        replaced = tuple(os.fsencode(f"{name}=") for name in changes)
        kept = [entry for entry in self.entries if not entry.startswith(replaced)]
        return kept + [os.fsencode(f"{name}={value}") for name, value in changes.items() if value]


def _field(status: bytes, name: bytes) -> bytes:
    return status.partition(b"\n%b:" % name)[2].split()[0]


def _inherited(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:  # the listing's own descriptor
        return False
