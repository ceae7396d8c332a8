"""What transformers gives, in the terms of our results."""

import random

import torch


def random_prompts(lengths, seed=0, vocabulary=range(4, 320)):
    generator = random.Random(seed)
    return [generator.choices(vocabulary, k=length) for length in lengths]


class Oracle:
    def __init__(self, model):
        self.model = model
        self.has_encoder = model.config.is_encoder_decoder

    def generate(self, prompt, max_tokens, decoder_prefix=(), **options):
        """Each sequence without its end token, and for beams their scores."""
        start = len(prompt)
        if self.has_encoder:
            decoder = [self.model.generation_config.decoder_start_token_id, *decoder_prefix]
            start, options = len(decoder), options | {"decoder_input_ids": torch.tensor([decoder])}
        if "eos_token_id" in options:
            # Once the model's own end token no longer ends a sequence, we do not force it at the limit either.
            options = options | {"forced_eos_token_id": None}
        output = self.model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=max_tokens,
            return_dict_in_generate=True,
            output_scores=True,
            **{"do_sample": False} | options,
        )
        ends = options.get("eos_token_id", self.model.generation_config.eos_token_id)
        ends = ends if isinstance(ends, list) else [ends]
        sequences = [_before(row[start:].tolist(), ends) for row in output.sequences]
        return sequences, output.sequences_scores.tolist() if "sequences_scores" in output else None

    def tokens(self, prompt, max_tokens, **options):
        return self.generate(prompt, max_tokens, **options)[0][0]

    @torch.no_grad()
    def logits(self, prompt, generated=()):
        """A row for each of the decoder's positions."""
        if not self.has_encoder:
            return self.model(torch.tensor([[*prompt, *generated]])).logits[0]
        decoder = torch.tensor([[self.model.generation_config.decoder_start_token_id, *generated]])
        return self.model(torch.tensor([prompt]), decoder_input_ids=decoder).logits[0]


def _before(tokens, ends):
    return tokens[: next((index for index, token in enumerate(tokens) if token in ends), len(tokens))]
