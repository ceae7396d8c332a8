import psutil
import pytest

from service_core.hardware.memory import host_memory

MIB = 2**20
V2 = {
    "memory.max": 100 * MIB,
    "memory.current": 70 * MIB,
    "memory.stat": f"anon 1\nactive_file {MIB}\ninactive_file {MIB}",
}
V1 = {
    "memory.limit_in_bytes": 100 * MIB,
    "memory.usage_in_bytes": 70 * MIB,
    "memory.stat": f"inactive_file 1\ntotal_active_file {MIB}\ntotal_inactive_file {MIB}",
}
UNLIMITED = {"memory.max": "max", "memory.current": MIB}


def system(root, listing, groups):
    for folder, files in {
        "proc/self": {"cgroup": listing},
        **{f"sys/fs/cgroup/{k}": v for k, v in groups.items()},
    }.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (root / folder / name).write_text(f"{content}\n")
    return root


@pytest.mark.parametrize(
    "listing, groups",
    [
        ("0::/", {"": V2}),
        ("0::/pods/one/app", {"pods/one": V2, "pods/one/app": UNLIMITED}),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", {"memory/docker/a": V1}),
        ("4:memory:/docker/seen-as-the-root", {"memory": V1}),
    ],
)
def test_the_cgroups_limit_counts_and_its_file_cache_is_available(tmp_path, listing, groups):
    assert host_memory(system(tmp_path, listing, groups)) == (100 * MIB, 32 * MIB)


def test_without_a_limit_the_machines_memory_counts(tmp_path):
    assert host_memory(tmp_path).total == psutil.virtual_memory().total
    assert host_memory(system(tmp_path, "0::/", {"": UNLIMITED})).total == psutil.virtual_memory().total
