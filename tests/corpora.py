"""Small text corpora whose words are their own token numbers."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers

import ppa

WORDS = 500
END = WORDS


def write_tokenizer(path, end="<|endoftext|>"):
    vocabulary = {f"w{n}": n for n in range(WORDS)} | {end: END}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path))
    return str(path)


def documents(count=40, longest=70, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(1, WORDS, random.integers(1, longest)).tolist() for _ in range(count)]


def text_of(tokens):
    return " ".join(f"w{n}" for n in tokens)


def write_corpus(folder, tokens, form="files"):
    """Write the documents as files or as a table, and return the source."""
    folder.mkdir(exist_ok=True)
    texts = list(map(text_of, tokens))
    if form == "files":
        for number, text in enumerate(texts):
            (folder / f"{number:04d}.txt").write_text(text)
        return {"type": "files", "path": folder, "field": "text"}
    path = folder / f"corpus.{form}"
    if form == "parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=16)
    else:
        with pa.output_stream(path) as file:  # which compresses by the ending
            file.write("".join(json.dumps({"text": it}) + "\n" for it in texts).encode())
    return {"type": "table", "path": path, "field": "text"}


def packing(source, before=(), after=(), **options):
    tokenize = {"tokenize": {"tokenizer": write_tokenizer("tokenizer.json")}}
    pack = {"pack_tokens": {"length": 16, "group": 9} | options}
    return ppa.Pipeline(source=source, stages=["decode_text", tokenize, *before, pack, *after])


def joined(tokens):
    return [token for document in tokens for token in (*document, END)]


def text_in(batches):
    """The tokens that are no padding, in order."""
    rows = (row for it in batches for row in zip(it["text"], it["text_length"], strict=True))
    return [token for window, length in rows for token in window[:length].tolist()]
