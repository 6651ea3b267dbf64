"""Local sockets have no permissions, so each side checks who the other is."""

import _socket
import os
import sys


def is_own_user(connection: _socket.socket) -> bool:
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[4:8], sys.byteorder) == os.geteuid()
