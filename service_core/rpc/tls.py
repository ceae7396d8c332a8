"""A server's certificates, for its gRPC and HTTP ports alike."""

import ssl

import grpc

from service_core.errors import InvalidArgument
from service_core.settings import ServerSettings


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """The server's TLS settings, checked; None without TLS."""
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise InvalidArgument("TLS_INVALID", "TLS needs both --tls-cert and --tls-key.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    files = f"{settings.tls_cert} and {settings.tls_key} as a PEM certificate and its unencrypted key"
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        if settings.tls_client_ca:
            files = f"{settings.tls_client_ca} as PEM certificates"
            context.load_verify_locations(settings.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise InvalidArgument("TLS_INVALID", f"Cannot use {files}: {error.strerror}.") from None
    return context


def grpc_credentials(settings: ServerSettings) -> grpc.ServerCredentials | None:
    if not (tls_context(settings) and settings.tls_key and settings.tls_cert):
        return None
    return grpc.ssl_server_credentials(
        [(settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())],
        root_certificates=settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None,
        require_client_auth=settings.tls_client_ca is not None,
    )
