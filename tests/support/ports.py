"""Loopback ports that nobody can take between choosing one and binding it."""

import socket
import sys

_holders = {}


def free_port(host="127.0.0.1", port=0):
    """Reserve a port until `release_port`, or until this process ends.

    On Linux, a socket that is bound but does not listen keeps the kernel from handing its port
    out again. Connections are refused, and a server that asks for this very port still gets it,
    as often as it restarts. Elsewhere that server would be refused, so the port is only chosen.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    # Some servers set only this option. It comes after `bind`, which must not share a port.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    address = holder.getsockname()
    _holders[address] = holder
    if sys.platform != "linux":
        holder.close()
    return address[1]


def release_port(port, host="127.0.0.1"):
    if holder := _holders.pop((host, port), None):
        holder.close()
