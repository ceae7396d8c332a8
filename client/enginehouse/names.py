"""The artifact name of a build that gives none."""

import re
import unicodedata
from pathlib import PurePosixPath


def default_name(source: str) -> str:
    """From a path or a hub id. Empty if it has nothing that a name may hold."""
    path = PurePosixPath(source)
    if path.parent.name == "snapshots":
        last = path.parent.parent.name.rpartition("--")[2]
    else:
        last = re.sub(r"\.(nemo|qnemo|pt)$", "", path.name)
    plain = unicodedata.normalize("NFKD", last).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9._]+", "-", plain.lower()).strip("-._")[:128]
