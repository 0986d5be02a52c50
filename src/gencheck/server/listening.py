"""A socket for one of gencheck's own servers."""

import socket

from gencheck.records.errors import GencheckError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise GencheckError(f"Cannot listen on {host}:{port} ({error.strerror}); choose another --port.") from None
