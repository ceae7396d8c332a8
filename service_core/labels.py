"""Labels on builds, artifacts, models and adapters. An empty value is the same as no label."""

import re
from collections.abc import Mapping

from service_core.errors import InvalidArgument

MAX_LABELS = 64
_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,127}")
_LONGEST_VALUE = 256


def checked_labels(given: Mapping[str, str]) -> dict[str, str]:
    for key, value in given.items():
        if not _KEY.fullmatch(key) or len(value) > _LONGEST_VALUE or not value.isprintable():
            raise InvalidArgument(
                "INVALID_LABEL",
                f"The label {key[:200]!r} is not valid. A key has 1 to 128 letters, digits, '.', '_', '/' and '-', "
                f"and starts with a letter or digit. A value is one line of up to {_LONGEST_VALUE} characters.",
            )
    return dict(given)


def relabelled(labels: Mapping[str, str], changes: Mapping[str, str]) -> dict[str, str]:
    result = {key: value for key, value in sorted({**labels, **changes}.items()) if value}
    if len(result) > MAX_LABELS:
        raise InvalidArgument("INVALID_LABEL", f"That makes {len(result)} labels; the most is {MAX_LABELS}.")
    return result


def has_labels(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return all(labels.get(key, "") == value for key, value in wanted.items())
