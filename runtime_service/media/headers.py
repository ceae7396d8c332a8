"""How long a sound file says that it is. FFmpeg reads one that was cut short as far as it goes, without a word."""

import re

# A writer that cannot seek back states no size, or about the largest. No request holds this much.
_UNKNOWN_BYTES = 1 << 30
# Some writers count a header or a tag too many.
_SLACK_BYTES = 256
_OGG_HEADER_BYTES = 27
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
# The flags say that the counts of frames and of bytes follow.
_XING = re.compile(rb"(?:Xing|Info)\x00\x00\x00[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)


def is_cut_short(data: bytes, container: str) -> bool:
    """`container` is the first of FFmpeg's names for the format."""
    read = _READERS.get(container)
    return read is not None and len(data) + _SLACK_BYTES < read(data) < _UNKNOWN_BYTES


def _wav(data: bytes) -> int:
    end, name = 12, b""
    while data.startswith(b"RIFF") and name != b"data" and end + 8 <= len(data):
        name, size = data[end : end + 4], int.from_bytes(data[end + 4 : end + 8], "little")
        end += 8 + size + size % 2
    return end if name == b"data" else 0


def _mp3(data: bytes) -> int:
    """Only a Xing header says, in the first frame."""
    start = 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(data[6:10])) if data.startswith(b"ID3") else 0
    found = _XING.search(data, start, start + 64)
    return start + int.from_bytes(found[1], "big") if found else 0


def _ogg(data: bytes) -> int:
    """To the end of the last page that was begun. Many recorders do not mark the stream's last one."""
    end = 0
    while data.startswith(b"OggS", end) and (table := end + _OGG_HEADER_BYTES) <= len(data):
        count = data[table - 1]
        end = table + count + sum(data[table : table + count])
    return end


def _mov(data: bytes) -> int:
    end = 0
    while data[end + 4 : end + 8].isalpha() and (size := int.from_bytes(data[end : end + 4], "big")) >= 8:
        end += size
    return end


def _matroska(data: bytes) -> int:
    before, _, rest = data[:256].partition(_MATROSKA_SEGMENT)
    width = 9 - int.from_bytes(rest[:1], "big").bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(rest[:width], "big") & unknown
    return 0 if size == unknown else len(before) + len(_MATROSKA_SEGMENT) + width + size


_READERS = {"wav": _wav, "mp3": _mp3, "ogg": _ogg, "mov": _mov, "matroska": _matroska}
