"""Names for pages by content: all that their keys and values depend on."""

from hashlib import blake2b

import msgspec

from model_executors.native.scheduling.job import Job, Sequence


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


def _context_key(job: Job) -> bytes:
    if not job.context_key:
        request = job.request
        files = [request.lora, *(rows and rows.file for rows in (request.prompt_table, request.encoder_output))]
        context = [file and file.digest for file in files], request.tenant, request.decoding.cache_salt
        job.context_key = _digest(msgspec.msgpack.encode([*context, job.source.tobytes()]))
    return job.context_key


def source_keys(job: Job, pages: int) -> list[bytes]:
    """An encoder reads both ways, so each of its pages depends on the whole source."""
    context = _context_key(job)
    return [b"%b source %d" % (context, page) for page in range(pages)]


def prefix_keys(sequence: Sequence, columns: range, page_size: int) -> list[bytes]:
    """The keys of these pages of the sequence, which must be full."""
    keys, spans = sequence.keys, sequence.job.spans
    if columns and len(keys) < columns.stop:
        key = keys[-1] if keys else _context_key(sequence.job)
        for start in range(len(keys) * page_size, columns.stop * page_size, page_size):
            content = sequence.tokens[start : start + page_size].tobytes()
            if spans and (shown := spans.within(start, start + page_size)):
                # All pictures have the same placeholder.
                content += msgspec.msgpack.encode([(span, spans.names[span.picture]) for span in shown])
            key = _digest(key + content)
            keys.append(key)
    return keys[columns.start : columns.stop]
