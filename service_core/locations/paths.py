"""Sources on the server's own disks, kept within the allowed roots."""

import os
from collections.abc import Sequence
from pathlib import Path

from service_core.errors import InvalidArgument, NotFound, PermissionDenied

_MOST_FILES = 200_000


def check_allowed(path: Path, roots: Sequence[Path]) -> None:
    # Permission comes first, so that the answer never tells what exists outside the roots.
    real = Path(os.path.realpath(path))
    allowed = [*roots, *_hub_blobs(Path(os.path.realpath(path.parent)), roots)]
    if not _inside(real, allowed) and not _is_shared_blob(path, real, allowed):
        raise PermissionDenied(
            "PATH_NOT_ALLOWED",
            f"This server may not read {path}: with links resolved, it is outside the allowed roots. "
            "Upload it, or add its folder to the server's --allowed-roots.",
        )
    try:
        real.stat()
    except PermissionError:
        raise PermissionDenied("PATH_NOT_ALLOWED", f"The server's user may not read {path}.") from None
    except OSError:
        raise NotFound("SOURCE_NOT_FOUND", f"{path} does not exist on the server.") from None


def check_files(folder: Path, names: Sequence[str], roots: Sequence[Path]) -> None:
    allowed = [*roots, *_hub_blobs(folder.resolve(), roots)]
    for name in names:
        check_allowed(folder / name, allowed)
        if not (folder / name).is_file():
            raise InvalidArgument("INVALID_LOCATION", f"{folder / name} is not a regular file.")
        if not os.access(folder / name, os.R_OK):
            raise PermissionDenied("PATH_NOT_ALLOWED", f"The server's user may not read {folder / name}.")


def link_files(folder: Path, names: Sequence[str], view: Path) -> Path:
    """Fill `view` with links to these files of `folder`."""
    view.mkdir(parents=True, exist_ok=True)
    for name in names:
        link = view / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to((folder / name).resolve())
    return view


def list_files(folder: Path) -> list[str]:
    """Relative paths of the files below `folder`, through links, without hidden folders such as `.git`."""
    names: list[str] = []
    visited = {folder.resolve()}
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = {name: Path(parent, name).resolve() for name in folders if not name.startswith(".")}
        folders[:] = [name for name, target in real.items() if target not in visited]
        visited.update(real.values())
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files]
        if len(names) > _MOST_FILES:
            raise InvalidArgument("INVALID_LOCATION", f"{folder} holds over {_MOST_FILES} files. Name one model.")
    return sorted(names)


def _inside(path: Path, roots: Sequence[Path]) -> bool:
    return any(path.is_relative_to(root) for root in roots)


def _is_shared_blob(path: Path, real: Path, allowed: Sequence[Path]) -> bool:
    """A repository's blob may link on to `<cache>/blobs`. The rest of that folder is other repositories'."""
    try:
        blobs = Path(os.path.realpath((path.parent / path.readlink()).parent))
    except OSError:  # not a link
        return False
    is_repos = blobs.name == "blobs" and blobs.parent.name.startswith("models--") and _inside(blobs, allowed)
    return is_repos and real.is_relative_to(blobs.parent.parent / "blobs")


def _hub_blobs(folder: Path, roots: Sequence[Path]) -> list[Path]:
    """The files of a hub cache's snapshot are links into its `blobs`, so allowing the one allows the other."""
    if not _inside(folder, roots):
        return []
    return [up.parent / "blobs" for up in folder.parents if up.name == "snapshots"]
