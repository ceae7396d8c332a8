"""Tiny random embedders and classifiers, and what transformers makes of them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support import tiny_tokenizers

VOCAB_SIZE = 320
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODER = _SIZES | {"max_position_embeddings": 200}
_DECODER = _SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 256, "pad_token_id": 0, "head_dim": 8}
CONFIGS = {
    "bert": _ENCODER,
    "roberta": _ENCODER | {"type_vocab_size": 1, "pad_token_id": 0},
    "xlm-roberta": _ENCODER | {"type_vocab_size": 1, "pad_token_id": 3},
    "camembert": _ENCODER | {"pad_token_id": 0},
    "mpnet": _ENCODER,
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 200},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    "llama": _DECODER,
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": 24},
    "gemma2": _DECODER | {"sliding_window": 24},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "pad_token_id": 0},
}
_WORDS = tiny_tokenizers.CORPUS.split()
# From one word to more than any of these models takes.
TEXTS = [" ".join((_WORDS * 12)[start : start + length]) for start, length in enumerate((1, 2, 7, 30, 90, 400, 3))]


def tiny(family, folder, labels=0, **config):
    """With `labels`, a classifier; otherwise the bare model, as sentence-transformers saves it."""
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | {"vocab_size": VOCAB_SIZE} | config)
    if labels:
        config.num_labels = labels
    model = model_class(family, labels).from_config(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in sorted(model.named_parameters()):
            noise = torch.randn(tensor.shape, generator=generator)
            spread = 0.05 if name.endswith(".q.weight") else 0.2
            tensor.copy_(tensor.mean().round() + 0.1 * noise if tensor.ndim == 1 else spread * noise)
    model.save_pretrained(folder)
    if family == "t5":
        tiny_tokenizers.write_sentencepiece_like(folder, VOCAB_SIZE)
    elif "max_position_embeddings" in CONFIGS[family] and "head_dim" not in CONFIGS[family]:
        _write_word_pieces(folder, typed=family == "bert")
    else:
        tiny_tokenizers.write_byte_level(folder, VOCAB_SIZE)
    edit_json(folder / "tokenizer_config.json", model_max_length=160)
    return folder


def model_class(family, labels):
    if labels:
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel


def with_modules(folder, mode="mean", after=("Normalize",), **settings):
    """sentence-transformers' files, as its releases up to 5 write them."""
    kinds = ["Transformer", "Pooling", *after]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_Pooling").mkdir()
    flag = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens"}.get(mode, mode)
    edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=32, **{f"pooling_mode_{flag}": True})
    edit_json(folder / "config_sentence_transformers.json", **settings)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@torch.no_grad()
def expected(folder, texts, seconds=None, model=None, mode="mean"):
    """A classifier's logits, or the pooled states, from one padded batch."""
    config = transformers.AutoConfig.from_pretrained(folder)
    labels = config.architectures[0].endswith("Classification")
    model = model or model_class(config.model_type, labels).from_pretrained(folder, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(texts, seconds, padding=True, truncation=True, return_tensors="pt")
    output, mask = model.eval()(**batch), batch.attention_mask
    if labels:
        return output.logits.numpy()
    if mode == "lasttoken":
        return output.last_hidden_state[range(len(texts)), mask.sum(1) - 1].numpy()
    return ((output.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).numpy()


def _write_word_pieces(folder, typed):
    """Id 1 is never made, since MPNet takes it for padding whatever its config says, and neither is 3."""
    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    words = sorted({word.strip(".,:?").lower() for word in _WORDS} - set(letters))
    special = ["[PAD]", "[MASK]", "[UNK]", "[unused]", "[CLS]", "[SEP]"]
    pieces = [*special, *letters, *(f"##{letter}" for letter in letters), *words]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    ends = ("[SEP]", 5), ("[CLS]", 4)
    tokenizer.post_processor = processors.BertProcessing(*ends) if typed else processors.RobertaProcessing(*ends)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", *["token_type_ids"] * typed, "attention_mask"]
    settings = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "model_input_names": names}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", **settings)
