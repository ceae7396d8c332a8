"""Later turns need reasoning back, and clients keep only that which has a `signature` or `encrypted_content`."""

import base64

from runtime_service.api.http.fields import invalid

_PREFIX = "reasoning."


def signature_of(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def reasoning_in(name: str, signature: str) -> str:
    """`name` is that of the field. Another server's signature holds nothing that can be read."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise invalid(f"The reasoning's `{name}` is damaged. Send it back as it came.") from None
