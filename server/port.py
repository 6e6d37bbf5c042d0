"""The server's port, claimed before the model loads. This module imports little, so that it can come first."""

import ipaddress
import socket

from recipec.schema.errors import RecipecError


class Port:
    """Bound at once, yet refusing connections until `listen`, as those who poll for readiness expect."""

    def __init__(self, host: str, number: int) -> None:
        self._name = f"port {number} of {host}"
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(host, number, type=socket.SOCK_STREAM)[0]
            self._socket = socket.socket(family, kind, protocol)
            # A server that has just stopped leaves connections in TIME_WAIT.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            self._socket.bind(address)
        except (OSError, UnicodeError) as error:
            raise self._refusal(error) from None

    @property
    def url(self) -> str:
        host, number = self._socket.getsockname()[:2]
        return f"http://[{host}]:{number}" if ":" in host else f"http://{host}:{number}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback

    def listen(self) -> socket.socket:
        try:
            self._socket.listen(socket.SOMAXCONN)
        except OSError as error:
            raise self._refusal(error) from None
        return self._socket

    def close(self) -> None:
        self._socket.close()

    def _refusal(self, error: Exception) -> RecipecError:
        reason = error.strerror if isinstance(error, OSError) else error
        return RecipecError(f"cannot listen on {self._name}: {reason}; choose another --port or --host")
