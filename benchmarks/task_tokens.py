"""The language-model task: its corpus, and the usual code with Hugging Face `datasets`."""

import itertools
import json
from pathlib import Path

import datasets
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.utils.data import DataLoader

import ppa

DOCUMENTS, WINDOW, END_OF_TEXT = 12_000, 1024, "<|endoftext|>"


def pipeline(data: Path) -> ppa.Pipeline:
    """pipelines/language-model.yaml, on this corpus and with its tokenizer."""
    stages = [ppa.Tokenize(tokenizer=str(data / "tokenizer.json")), ppa.PackTokens(length=WINDOW)]
    source = ppa.Table(path=data / "corpus.jsonl", field="text")
    return ppa.Pipeline(name="language-model", source=source, stages=stages)


def _train_tokenizer(paragraphs: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(paragraphs, trainer)
    return tokenizer


def _pack_with_datasets(data: Path, tokenizer: Tokenizer) -> None:
    """Tokenise, join and cut. Only `input_ids` is kept, since more columns would load slower."""
    end = tokenizer.token_to_id(END_OF_TEXT)

    def windows(batch: dict[str, list[str]]) -> dict[str, np.ndarray]:
        texts = ([*it.ids, end] for it in tokenizer.encode_batch_fast(batch["text"]))
        joined = np.fromiter(itertools.chain.from_iterable(texts), np.int32)
        return {"input_ids": joined[: len(joined) // WINDOW * WINDOW].reshape(-1, WINDOW)}

    corpus = datasets.Dataset.from_json(str(data / "corpus.jsonl"), cache_dir=str(data / "cache"))
    features = datasets.Features(input_ids=datasets.List(datasets.Value("int32"), length=WINDOW))
    packed = corpus.map(windows, batched=True, remove_columns=["text"], features=features)
    packed.save_to_disk(data / "packed")


def make_corpus(shared_data: Path, folder: Path, times: int = 1) -> Path:
    """A folder with corpus.jsonl and tokenizer.json.

    Each document is a random choice of the chapters' paragraphs: about 20 million tokens in all.
    """
    data = folder / "tokens"
    data.mkdir(parents=True, exist_ok=True)
    pages = sorted((shared_data / "html").rglob("*html"))
    texts = (ppa.HtmlText().apply(page.read_bytes(), np.empty(0)) for page in pages)
    paragraphs = [line for text in texts for line in text.splitlines()]
    random = np.random.default_rng(0)
    with (data / "corpus.jsonl").open("w") as corpus:
        for count in np.ceil(random.lognormal(2.7, 1.0, DOCUMENTS * times)).astype(int):
            chosen = random.integers(len(paragraphs), size=count)
            print(json.dumps({"text": "\n".join(paragraphs[n] for n in chosen)}), file=corpus)
    _train_tokenizer(paragraphs).save(str(data / "tokenizer.json"))
    return data


def make_data(shared_data: Path, folder: Path, times: int = 1) -> Path:
    """The corpus, and beside it the windows as `datasets` has packed them."""
    data = make_corpus(shared_data, folder, times)
    if times == 1:
        _pack_with_datasets(data, Tokenizer.from_file(str(data / "tokenizer.json")))
    return data


def stock_loader(data: Path, batch_size: int, workers: int) -> DataLoader:
    """Shuffled batches of int64 `input_ids`, from the memory-mapped windows."""
    windows = datasets.load_from_disk(data / "packed").with_format("torch")
    return DataLoader(
        windows, batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
