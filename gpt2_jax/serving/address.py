"""Opens the server's socket, and tells which host names refer to this machine."""

import contextlib
import ipaddress
import secrets
import socket
import urllib.parse

from gpt2_jax import arguments
from gpt2_jax.errors import UserError


def _as_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name)
    return None


def is_loopback(host: str) -> bool:
    """Returns whether only this machine can reach a server that listens on `host`."""
    address = _as_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def new_key() -> str:
    """Returns an API key that nobody can guess."""
    return secrets.token_hex(16)


def listening(host: str, port: int) -> socket.socket:
    """Returns a socket that listens on `host` and `port`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UserError(
            f"Cannot listen on {arguments.shown(host)}, port {port}: {cause}. Choose another "
            "--port, or a --host that is this machine's."
        ) from None
    # Connections inherit this. Without it, a small piece of a stream may wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_own_name(header: str, host: str) -> bool:
    """Returns whether a Host header names this machine, not a site whose DNS points here."""
    try:
        name = urllib.parse.urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return False
    own = ("localhost", host.lower(), socket.gethostname().lower())
    return name in own or _as_address(name) is not None
