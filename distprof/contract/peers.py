"""Local sockets have no permissions, so each side checks who the other is."""

import _socket
import os


def credentials(connection: _socket.socket) -> tuple[int, int]:
    """The other side's pid and uid."""
    words = memoryview(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    return words[0], words[1]


def is_own_user(connection: _socket.socket) -> bool:
    return credentials(connection)[1] == os.geteuid()
