"""Small tokenizers that are made offline, in the two styles that real models use."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = (
    "The quick brown fox jumps over the lazy dog. Hello there, how are you today? "
    "translate English to German: the house is small and the garden is large. "
    "You are a helpful assistant and the user asks the system a question."
)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message['role'] }}\n"
    "{{ message['content'] }}</s>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
BYTE_LEVEL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SENTENCEPIECE_IDS = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}


def write_byte_level(folder, vocab_size, template="<s> $A"):
    """Covers any text, one byte a token at worst. Adds BOS, and so does its chat template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<pad>", "<s>", "</s>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    _save(tokenizer, folder, bos_token="<s>", chat_template=CHAT_TEMPLATE)


def write_sentencepiece_like(folder, vocab_size):
    """T5's style: spaces are part of the pieces, and the end token is appended."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["▁", *map(chr, range(33, 127)), *(f"▁{word.strip('.,:?')}" for word in CORPUS.split())]
    pieces += [f"{prefix}{letter}" for prefix in "▁" + letters for letter in letters]
    vocabulary = ["<pad>", "</s>", "<unk>", *dict.fromkeys(pieces)][:vocab_size]
    tokenizer = Tokenizer(models.Unigram([(piece, -1 - i / 1000) for i, piece in enumerate(vocabulary)], 2))
    tokenizer.add_special_tokens(vocabulary[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    _save(tokenizer, folder, unk_token="<unk>")


def _save(tokenizer, folder, **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "eos_token": "</s>",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
