"""A tiny vision model twice: in an executor of this process, and under transformers."""

import itertools
from contextlib import closing

import numpy as np
import torch
import transformers

from builder_service.convert import plan_conversion
from builder_service.verify.pictures import whole_processor
from builder_service.verify.reference_model import restore_sinusoids
from builder_service.verify.samples import Subject
from model_executors import open_executor
from model_executors.probes import complete
from model_executors.protocol import Decoding, Picture, Request, TensorFile
from model_formats.pictures.processor import Processor
from model_formats.pictures.settings import read_pictures
from model_formats.text.tokenizer import Tokenizer
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions

NEW_TOKENS = 6
_numbers = itertools.count()


class Built:
    def __init__(self, source, folder, **options):
        conversion = plan_conversion(source, BuildOptions(**{"dtype": "float32", "max_beam_width": 2} | options))
        conversion.write(folder)
        self.source, self.folder, self.conversion = source, folder, conversion
        self.subject = Subject(folder=folder, backend="native", limits=conversion.limits)
        self.pictures, self.tokenizer = read_pictures(folder / "tokenizer"), Tokenizer(folder / "tokenizer")
        assert self.pictures, conversion.notes
        self._processor = Processor(folder / "tokenizer")
        kind = transformers.AutoModelForImageTextToText
        self.model = kind.from_pretrained(source, dtype=torch.float32, attn_implementation="eager").eval()
        restore_sinusoids(self.model)

    def open(self, **options):
        options = LoadOptions(**{"device": "cpu", "kv_cache_tokens": 2048} | options)
        return closing(open_executor("native", self.folder, self.conversion.limits, options))

    def request(self, text, images, tenant="", **decoding):
        """`text` has `{}` for each picture."""
        number, pictures, texts = next(_numbers), [], []
        for index, image in enumerate(images):
            processed = self._processor.process(image, path := self.folder.parent / f"picture-{number}-{index}")
            pictures.append(Picture(TensorFile(processed.digest, str(path)), processed.rows))
            texts.append(processed.text)
        text, entry = self._marked(text), self.pictures.entry
        text = self.pictures.expand(text, texts) if entry == "tokens" else text
        prompt, source = self.tokenizer.encode(text, True), None
        if (start := self.conversion.generation.decoder_start_id) is not None:
            prompt, source = [start], prompt if entry == "prompt_table" else None
        decoding = Decoding(**{"max_tokens": NEW_TOKENS, "generation_logits": True} | decoding)
        return Request(
            id=number, prompt=prompt, source=source, pictures=tuple(pictures), decoding=decoding, tenant=tenant
        )

    @torch.no_grad()
    def expected(self, text, images, new_tokens=NEW_TOKENS, **options):
        """The logits of transformers' own greedy `generate`, from its own processor."""
        model, text = self.model, self._marked(text)
        processor = transformers.AutoImageProcessor.from_pretrained(self.source, backend="pil")
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.source)
        if self.pictures.entry == "tokens":
            whole = whole_processor(model.config, self.source, processor, tokenizer)
            inputs = dict(whole(images=[images] if images else None, text=[text], return_tensors="pt"))
        else:
            inputs = dict(processor(images, return_tensors="pt"))
        if self.pictures.entry == "prompt_table":
            model.config.image_token_index = 0
            inputs["input_ids"] = torch.tensor([[0] * model.config.num_query_tokens + tokenizer.encode(text)])
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        plain = {"do_sample": False, "eos_token_id": None, "forced_eos_token_id": None}
        output = model.generate(
            **inputs, **plain | options, max_new_tokens=new_tokens, output_logits=True, return_dict_in_generate=True
        )
        return output.sequences[0, -new_tokens:].tolist() if options else torch.cat(output.logits).numpy()

    def _marked(self, text):
        return text.replace("{}", self.pictures.marker)


def run(executor, *requests):
    """For each request its logits, and how many tokens came from the cache."""
    results = []
    for outputs in complete(executor, requests).values():
        details = [output.details for output in outputs if output.details]
        logits = np.concatenate([np.load(each.generation_logits) for each in details if each.generation_logits])
        results.append((logits, max(each.cached_tokens for each in details)))
    return results


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=0)
