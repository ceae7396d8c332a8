"""How long a sound file says that it is. FFmpeg reads one that was cut short as far as it goes, without a word."""

import re

# A writer that cannot seek back states no size, or about the largest. No request holds this much.
_UNKNOWN_BYTES = 1 << 30
# Some writers of WAV and MP3 count a header or a tag too many.
_SLACK_BYTES = 256
_OGG_HEADER_BYTES = 27
_BOX_HEADER_BYTES = 8
# The flags of Xing's say that the counts of frames and of bytes follow.
_MP3_HEADER = re.compile(rb"(?:(?:Xing|Info)\x00\x00\x00[\x03\x07\x0b\x0f].{4}|VBRI.{6})(.{4})", re.DOTALL)
# Matroska's segment and cluster, which a recorder writes before it knows their sizes.
_OPEN_ENDED = (b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75")


def is_cut_short(data: bytes, container: str) -> bool:
    """`container` is the first of FFmpeg's names for the format."""
    read = _READERS.get(container)
    return read is not None and len(data) < read(data) < _UNKNOWN_BYTES


def _wav(data: bytes) -> int:
    """RF64 has the size of its data in its first chunk."""
    end, name = 12, b""
    while data.startswith((b"RIFF", b"RF64")) and name != b"data" and end + 8 <= len(data):
        name, size = data[end : end + 4], int.from_bytes(data[end + 4 : end + 8], "little")
        size = int.from_bytes(data[28:36], "little") if name == b"data" and data.startswith(b"RF64") else size
        end += 8 + size + size % 2
    return end - _SLACK_BYTES if name == b"data" else 0


def _mp3(data: bytes) -> int:
    """Only a Xing or VBRI header says, in the first frame."""
    start = 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(data[6:10])) if data.startswith(b"ID3") else 0
    found = _MP3_HEADER.search(data, start, start + 64)
    return start + int.from_bytes(found[1], "big") - _SLACK_BYTES if found else 0


def _ogg(data: bytes) -> int:
    """To the end of the last page that was begun. Many recorders do not mark the stream's last one."""
    end = 0
    while end < len(data) and b"OggS".startswith(data[end : end + 4]):
        table = end + _OGG_HEADER_BYTES
        count = sum(data[table - 1 : table])
        end = table + count + sum(data[table : table + count])
    return end


def _mov(data: bytes) -> int:
    end, name = 0, b""
    while data[end + 4 : end + 8].isalpha():
        name, size = data[end + 4 : end + 8], int.from_bytes(data[end : end + 4], "big")
        if (size := int.from_bytes(data[end + 8 : end + 16], "big") if size == 1 else size) < _BOX_HEADER_BYTES:
            return 0
        end += size
    # A fragment's sound follows its header.
    return end + _BOX_HEADER_BYTES * (name == b"moof")


def _matroska(data: bytes) -> int:
    """To the end of the segment or, if that has no size, of the last element that has one."""
    end = 0
    while end < len(data) and (at := end + _width(data[end])) < len(data):
        name, width = data[end:at], _width(data[at])
        if len(name) > 4 or width > 8:
            return 0
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[at : at + width], "big") & unknown
        end = at + width + (0 if size == unknown and name in _OPEN_ENDED else size)
        if name == _OPEN_ENDED[0] and size not in (0, unknown):
            break
    return end


def _width(first: int) -> int:
    """In bytes, of one of Matroska's numbers."""
    return 9 - first.bit_length()


_READERS = {"wav": _wav, "mp3": _mp3, "ogg": _ogg, "mov": _mov, "matroska": _matroska}
