"""Reasoning that is not to be displayed travels in its block's signature, since later turns need it back."""

import base64

from runtime_service.api.http.fields import invalid

_PREFIX = "reasoning."


def signature_of(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def reasoning_in(signature: str) -> str:
    """Another server's signature holds nothing that can be read."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise invalid("A thinking block's `signature` is damaged. Send it back as it came.") from None
