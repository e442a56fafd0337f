"""The tables of large.py: many classes, text, embeddings, and factors with many levels."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import read_table
from scipy import sparse
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import OneHotEncoder

# Short quotations by subject, from Debian's package "fortunes".
FORTUNES = Path("/usr/share/games/fortunes")
_ENCODER = "Xenova/all-MiniLM-L6-v2"
_EMBEDDINGS = Path(tempfile.gettempdir()) / "sklearn_blr_fortunes.npy"
_N_TOKENS, _BATCH = 48, 64


def fortunes(n_classes: int, n_texts: int) -> tuple[list[str], Any]:
    """Return texts from the largest subjects, in a fixed random order, and their subjects."""
    files = sorted(path for path in FORTUNES.iterdir() if not path.suffix)
    subjects = [path.read_text(encoding="utf-8", errors="replace").split("\n%\n") for path in files]
    subjects = sorted(subjects, key=len, reverse=True)[:n_classes]
    pairs = [
        (text, label) for label, texts in enumerate(subjects) for text in texts if text.strip()
    ]
    order = np.random.default_rng(0).permutation(len(pairs))[:n_texts]
    return [pairs[i][0] for i in order], np.array([pairs[i][1] for i in order])


def tfidf(n_classes: int, n_texts: int, n_words: int) -> tuple[Any, Any]:
    texts, y = fortunes(n_classes, n_texts)
    return TfidfVectorizer(max_features=n_words).fit_transform(texts), y


def embeddings() -> tuple[Any, Any]:
    """Return 384-dimensional sentence embeddings of 30 subjects. They are kept between runs."""
    texts, y = fortunes(30, 6250)
    if not _EMBEDDINGS.exists():
        from huggingface_hub import hf_hub_download
        from onnxruntime import InferenceSession
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(hf_hub_download(_ENCODER, "tokenizer.json"))
        tokenizer.enable_truncation(_N_TOKENS)
        tokenizer.enable_padding()
        session = InferenceSession(hf_hub_download(_ENCODER, "onnx/model.onnx"))
        order, X = np.argsort(list(map(len, texts))), np.empty((len(texts), 384))
        for batch in np.array_split(order, len(texts) // _BATCH):
            encoded = tokenizer.encode_batch([texts[i] for i in batch])
            ids, mask = (
                np.array([getattr(e, name) for e in encoded]) for name in ("ids", "attention_mask")
            )
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            X[batch] = np.sum(session.run(None, inputs)[0] * mask[..., None], axis=1)
        np.save(_EMBEDDINGS, X / np.linalg.norm(X, axis=1, keepdims=True))
    return np.load(_EMBEDDINGS), y


def clusters(n_rows: int, n_features: int, n_classes: int, gap: float) -> tuple[Any, Any]:
    """Return Gaussian classes with unit noise, whose centres have the sd `gap` in each feature."""
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=n_rows)
    centers = gap * rng.standard_normal((n_classes, n_features))
    return centers[y] + rng.standard_normal((n_rows, n_features)), y


def topics(n_texts: int, n_words: int, n_classes: int) -> tuple[Any, Any]:
    """Return the tf-idf of simulated texts of 80 words. Each class tilts Zipf's law its own way."""
    from sklearn.feature_extraction.text import TfidfTransformer

    rng = np.random.default_rng(0)
    tilts = 0.8 * rng.standard_normal((n_classes, n_words))
    cdfs = softmax(tilts - np.log(np.arange(10, n_words + 10)), axis=1).cumsum(axis=1)
    y = rng.integers(n_classes, size=n_texts)
    words = np.concatenate([np.searchsorted(cdfs[label, :-1], rng.random(80)) for label in y])
    entries = np.ones(words.size), (np.arange(n_texts).repeat(80), words)
    return TfidfTransformer().fit_transform(sparse.csr_array(entries, (n_texts, n_words))), y


def class_tables(data: Path | None) -> dict[str, Callable[[], tuple[Any, Any]]]:
    """Return a loader of each table. The first four fifths of its rows are for training."""

    def digits() -> tuple[Any, Any]:
        X, y = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(y))
        return X[order], y[order]

    def letter() -> tuple[Any, Any]:
        assert data is not None
        X, y = read_table(data / "classification" / "letter.csv.gz")
        return X.to_numpy(float), y.to_numpy(str)

    return {
        "digits": digits,
        **({"letter": letter} if data else {}),
        "clusters, 20 classes": partial(clusters, 750, 60, 20, 0.6),
        "clusters, 50 classes": partial(clusters, 6250, 384, 50, 0.25),
        "clusters, 100 classes": partial(clusters, 5000, 384, 100, 0.3),
        "quotations, embeddings": embeddings,
        "quotations, tf-idf, 10 classes": partial(tfidf, 10, 2000, 5000),
        "quotations, tf-idf, 20 classes": partial(tfidf, 20, 10_000, 20_000),
        "simulated tf-idf": partial(topics, 3750, 10_000, 10),
    }


def one_hot(fixed: Any, **factors: Any) -> tuple[Any, list[str | None]]:
    """Return a sparse X of the `fixed` columns and the factors' levels, with its `groups`."""
    blocks = [OneHotEncoder().fit_transform(codes[:, None]) for codes in factors.values()]
    groups: list[str | None] = [None] * fixed.shape[1]
    for name, block in zip(factors, blocks, strict=True):
        groups += [name] * block.shape[1]
    return sparse.hstack([sparse.csr_array(fixed), *blocks], format="csr"), groups


def random_effects(n_rows: int, n_fixed: int, *n_levels: int) -> tuple[Any, dict[str, Any], Any]:
    """Return fixed columns, crossed factors and y. Each factor and the noise have an sd of 1."""
    rng = np.random.default_rng(0)
    fixed = rng.standard_normal((n_rows, n_fixed))
    y = fixed @ rng.standard_normal(n_fixed) + rng.standard_normal(n_rows)
    factors = {}
    for index, size in enumerate(n_levels):
        factors[f"f{index}"] = codes = rng.integers(size, size=n_rows)
        y += rng.standard_normal(size)[codes]
    return fixed, factors, y
