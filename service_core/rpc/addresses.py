"""Addresses to listen on, and the rule that a server open to all stays on loopback."""

import ipaddress
import socket
from typing import NamedTuple

from service_core.errors import FailedPrecondition, InvalidArgument
from service_core.settings import ServerSettings


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def free_address(text: str) -> Address:
    """Parse HOST:PORT and try to bind it, since gRPC does not say why it cannot."""
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidArgument("INVALID_ADDRESS", f"{text!r} is not HOST:PORT, such as 127.0.0.1:50062.")
    address = Address(host.strip("[]"), int(port))
    try:
        family, _, _, _, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(place)
    except OSError as error:
        raise FailedPrecondition(
            "CANNOT_LISTEN", f"Cannot listen on {text}: {error.strerror}. Choose another address or port."
        ) from None
    return address


def refuse_open_access(address: Address, settings: ServerSettings, mutual_tls: bool) -> None:
    if settings.allow_unauthenticated or settings.tokens_file or mutual_tls:
        return
    places = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    if not all(ipaddress.ip_address(place[4][0]).is_loopback for place in places):
        raise FailedPrecondition(
            "AUTHENTICATION_REQUIRED",
            f"Anyone who can reach {address} could use this server. Give --tokens-file or --tls-client-ca, "
            "or accept that with --allow-unauthenticated.",
        )
