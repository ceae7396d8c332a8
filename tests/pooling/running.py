"""A conversion and its executor in this process, with the runtime's own reading of texts."""

import asyncio
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np

from builder_service.convert import plan_conversion
from builder_service.verify.samples import Subject
from model_executors import open_executor
from model_executors.probes import complete
from model_executors.protocol import Decoding, Request
from model_formats.text.framing import read_framing
from model_formats.text.tokenizer import Tokenizer
from runtime_service.requests.inputs import Texts
from runtime_service.requests.texts import TextReader
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions


def convert(source, folder, **options):
    conversion = plan_conversion(source, BuildOptions(**options))
    conversion.write(folder)
    return Subject(folder=folder, backend="native", limits=conversion.limits)


@contextmanager
def opened(subject, **load):
    with closing(open_executor("native", subject.folder, subject.limits, LoadOptions(**load))) as executor:
        yield executor


def read(subject, texts, seconds=(), task="embed", **fields):
    instance = SimpleNamespace(
        spec=subject.spec,
        limits=subject.limits,
        artifact=SimpleNamespace(manifest=subject),
        framing=read_framing(subject.folder / "tokenizer"),
        prompt_tokenizer=Tokenizer(subject.folder / "tokenizer"),
    )
    asked = Texts(task=task, texts=tuple(texts), second_texts=tuple(seconds), **fields)
    return asyncio.run(TextReader(instance, asked, "", 1 << 20).read(None))


def request(subject, texts, seconds=(), request_id=0, **fields):
    ids, pooling, _ = read(subject, texts, seconds, **fields)
    return Request(id=request_id, prompt=ids, pooling=pooling, decoding=Decoding(max_tokens=1))


def rows(asked, output):
    return np.frombuffer(output.details.pooled, np.float32).reshape(len(asked.pooling.lengths), -1)


def run(executor, asked):
    return rows(asked, complete(executor, [asked])[asked.id][-1])


def pooled(subject, texts, seconds=(), load=None, **fields):
    with opened(subject, **load or {}) as executor:
        return run(executor, request(subject, texts, seconds, **fields))
