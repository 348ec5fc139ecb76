"""The certificate with which the gateway serves HTTPS."""

import shutil
import ssl
from pathlib import Path

from gateway.config.settings import ServerSettings
from gateway.errors import SetupError


def check_certificate(settings: ServerSettings) -> None:
    """Raise unless TLS is off, or its two files can be used together."""
    cert, key = settings.tls_cert, settings.tls_key
    if not (cert or key):
        return
    if not (cert and key):
        raise SetupError("TLS needs both --tls-cert and --tls-key.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise SetupError(
            f"Cannot use {cert} and {key} for TLS ({error.strerror}): give a certificate and its "
            "own key, as PEM files with no passphrase."
        ) from error


def with_certificate_in(folder: Path, settings: ServerSettings) -> ServerSettings:
    """Settings that name a copy of the certificate, which a worker can load at any later time."""
    files = {"tls_cert": settings.tls_cert, "tls_key": settings.tls_key}
    copies = {
        name: Path(shutil.copyfile(file, folder / name)) for name, file in files.items() if file
    }
    return settings.model_copy(update=copies)
