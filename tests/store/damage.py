"""What a failing disk does to a store."""


def blob_path(store, digest):
    return store / "blobs" / digest.replace(":", "/")


def flip(path, place=-1):
    """Change one bit in place, so that every link to the file sees it. A second call undoes it."""
    path.chmod(0o644)
    place %= path.stat().st_size
    with path.open("r+b") as file:
        file.seek(place)
        value = file.read(1)[0]
        file.seek(place)
        file.write(bytes([value ^ 1]))
