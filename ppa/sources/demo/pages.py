"""Generating web pages in a made-up language, and a byte-pair vocabulary for it."""

import functools
import json
import string

import numpy as np

_WORDS = 5000


@functools.cache
def _lexicon() -> list[str]:
    random = np.random.default_rng(0)
    syllables = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
    return ["".join(random.choice(syllables, random.integers(1, 5))) for _ in range(_WORDS)]


def _words(random: np.random.Generator, count: int | np.integer) -> str:
    return " ".join(_lexicon()[rank % _WORDS] for rank in random.zipf(1.2, count).tolist())


def document(random: np.random.Generator) -> bytes:
    lines = (_words(random, random.integers(10, 80)) for _ in range(random.integers(1, 40)))
    return ".\n".join(lines).encode()


def page(random: np.random.Generator) -> bytes:
    words = functools.partial(_words, random)
    menu = "".join(f'<li><a href="/{n}">{words(2)}</a></li>' for n in range(60))
    paragraphs = "".join(
        f"<p>{words(random.integers(10, 60))} <em>{words(2)}</em> {words(20)}.</p>\n"
        for _ in range(random.integers(4, 30))
    )
    return (
        f'<!doctype html><html><head><meta charset="utf-8"><title>{words(5)}</title>'
        f'<script>var state = "{words(800)}";</script></head><body><nav><ul>{menu}</ul></nav>'
        f"<main><h1>{words(6)}</h1>{paragraphs}</main><footer>{words(30)}</footer></body></html>"
    ).encode()


def tokenizer(*special: str) -> bytes:
    """A tokenizer.json whose merges spell the commoner half of the lexicon from the left."""
    prefixes = (word[:end] for word in _lexicon()[: _WORDS // 2] for end in range(2, len(word) + 1))
    merged = list(dict.fromkeys(prefixes))
    tokens = [
        "[UNK]",
        *string.ascii_letters,
        *string.digits,
        *string.punctuation,
        *merged,
        *special,
    ]
    model = {
        "type": "BPE",
        "unk_token": tokens[0],
        "vocab": {token: number for number, token in enumerate(tokens)},
        "merges": [f"{token[:-1]} {token[-1]}" for token in merged],
    }
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    parts = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    return json.dumps(unused | parts | {"model": model}).encode()
