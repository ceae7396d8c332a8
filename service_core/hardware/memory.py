"""The host's memory as this process may use it: in a container, the cgroup's limit counts and not the machine's."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class Memory(NamedTuple):
    total: int
    available: int


class _Hierarchy(NamedTuple):
    mount: str
    limit: str
    usage: str
    # Entries of `memory.stat` that count as used, but that the kernel takes back before it kills.
    file_cache: tuple[str, ...]


# By the controller that /proc/self/cgroup names: none for cgroup v2.
_HIERARCHIES = {
    "": _Hierarchy("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Hierarchy(
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def host_memory(root: Path = Path("/")) -> Memory:
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available), *_cgroup_bounds(root)]
    return Memory(min(bound.total for bound in bounds), min(bound.available for bound in bounds))


def _cgroup_bounds(root: Path) -> Iterator[Memory]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        for hierarchy in filter(None, map(_HIERARCHIES.get, controllers.split(","))):
            # Any ancestor may have the tightest limit, and a container may see its own group as the root.
            for group in (Path(path), *Path(path).parents):
                if bound := _bound(root / hierarchy.mount / group.relative_to("/"), hierarchy):
                    yield bound


def _bound(folder: Path, hierarchy: _Hierarchy) -> Memory | None:
    try:
        limit, usage = (int((folder / name).read_text()) for name in (hierarchy.limit, hierarchy.usage))
    except (OSError, ValueError):  # No such group, or the limit is "max".
        return None
    # Sandboxed kernels such as gVisor have the limit but no statistics.
    stat = folder / "memory.stat"
    entries = dict(line.split() for line in stat.read_text().splitlines()) if stat.exists() else {}
    return Memory(limit, max(0, limit - usage + sum(int(entries.get(name, 0)) for name in hierarchy.file_cache)))
