"""Texts as word numbers, and the softmax baseline's classifier for them."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.arrays import Array
from oodscope.data.batches import Reading, Table
from oodscope.data.items import Items
from oodscope.data.opening import open_data
from oodscope.errors import OodscopeError
from oodscope.studies.shelf import Shelf

WORD = re.compile(r"\w+")
PADDING, UNKNOWN = 0, 1
MOST_WORDS, LONGEST_TEXT, WIDTH = 20_000, 400, 50


def read_texts(shelf: Shelf, name: str, substitute: str = "") -> tuple[Array, Array]:
    """The texts and labels of `<name>.csv`."""
    path, texts, labels = shelf.file(f"{name}.csv"), [], []
    for batch in open_data(Table(path, "text", "label"), Reading(kind="text")).batches:
        if not isinstance(batch.inputs, Items) or batch.labels is None:
            raise OodscopeError(f"{path} needs the columns `text` and `label`.")
        texts += batch.inputs.values
        labels.append(batch.labels)
    shelf.used[name] = path.name, substitute, len(texts)
    return np.array(texts, dtype=object), np.concatenate(labels)


class Vocabulary:
    """The commonest words of the training texts. Those seen once stay unknown, which gives that word a vector."""

    def __init__(self, texts: Sequence[str] | Array) -> None:
        counts = Counter(word for text in texts for word in _words(text))
        kept = (word for word, count in counts.most_common(MOST_WORDS) if count > 1)
        self._numbers = {word: number for number, word in enumerate(kept, UNKNOWN + 1)}
        self._length = max(len(_words(text)) for text in texts)

    def __len__(self) -> int:
        return len(self._numbers) + 2

    def encode(self, texts: Sequence[str] | Array) -> Tensor:
        """Padded or cut to the length of the longest training text."""
        numbers = np.full((len(texts), self._length), PADDING)
        for row, text in zip(numbers, texts, strict=True):
            words = _words(text)[: self._length]
            row[: len(words)] = [self._numbers.get(word, UNKNOWN) for word in words]
        return torch.from_numpy(numbers)


def averaged_words(words: int, classes: int, with_padding: bool) -> nn.Module:
    """A linear layer over the mean of word vectors, which are learned from scratch.

    `with_padding` counts the padding in the mean, as the authors' code does. A short text then gets small logits.
    """
    vectors = nn.EmbeddingBag(words, WIDTH, mode="mean", padding_idx=None if with_padding else PADDING)
    nn.init.normal_(vectors.weight, std=0.01)  # a rare word then says little, rather than something random
    return nn.Sequential(vectors, nn.Linear(WIDTH, classes))


def _words(text: str) -> list[str]:
    return WORD.findall(text.lower())[:LONGEST_TEXT]
