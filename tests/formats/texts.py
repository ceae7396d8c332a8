"""Seeded text for training small tokenizers, and for trying them."""

import random

_WORDS = [
    "the",
    "quick",
    "brown",
    "fox",
    "jumps",
    "over",
    "lazy",
    "dogs",
    "while",
    "translation",
    "models",
    "learn",
    "German",
    "über",
    "grünen",
    "Zügen",
    "Straße",
    "naïve",
    "café",
    "東京",
    "大学",
    "привет",
    "мир",
    "2024",
    "3.14",
    "don't",
    "e-mail",
    "snake_case",
    "CamelCase",
    "(note)",
    "end.",
    "really?!",
    "aaa",
    "aaaa",
]
_ODD = ["  ", "   ", "\n", "\t", "\r\n", "😀", "ﬁ", "\uff37", "é", "ℵℶ", "<s>", "</s>", "<unk>", "<extra_id_1>", "\n\n"]


def corpus(lines=400, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS, k=rng.randint(3, 12))) for _ in range(lines)]


def awkward_texts(count=300, seed=1):
    rng = random.Random(seed)
    parts = [*_WORDS, *_ODD, *[" "] * 30, *(word[1:-1] for word in _WORDS)]
    return ["", " ", *("".join(rng.choices(parts, k=rng.randint(1, 14))) for _ in range(count))]
