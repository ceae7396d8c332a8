"""A file in memory, which a server of the same user on this machine can open through /proc. Linux only."""

import os
import secrets
from collections.abc import Iterable
from typing import Any, BinaryIO

NAME_PREFIX = "enginehouse-"
AVAILABLE = hasattr(os, "memfd_create")


def seals() -> int:
    import fcntl

    return fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW


def share(parts: Iterable[Any]) -> tuple[BinaryIO, str]:
    """The sealed file, and the secret in its name. No crash leaves it behind."""
    import fcntl

    secret = secrets.token_hex(16)
    file = os.fdopen(os.memfd_create(NAME_PREFIX + secret, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "w+b")
    try:
        file.writelines(parts)
        file.flush()
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals())
    except BaseException:
        file.close()
        raise
    return file, secret
