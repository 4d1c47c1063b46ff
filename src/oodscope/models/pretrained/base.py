"""What the pretrained adapters share."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from oodscope.data.batches import Inputs
from oodscope.data.items import MASK, Clip, Items, Kind
from oodscope.models.adapter import Adapter, Feed, Row


class Pretrained(Adapter):
    kind: Kind
    main_input: str

    def encode(self, items: Items) -> list[Row]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(self.encode_one, items.values))

    def encode_one(self, item: Any) -> Row:
        raise NotImplementedError

    def feeds(self, inputs: Inputs) -> Iterator[Feed]:
        """A bare tensor is taken as preprocessed already."""
        for feed in super().feeds(inputs):
            yield Feed({self.main_input: feed.tensors}) if isinstance(feed.tensors, Tensor) else feed

    def stack(self, rows: list[Row]) -> Row:
        """With the main input first."""
        tensors = super().stack(rows)
        return {self.main_input: tensors[self.main_input]} | tensors if self.main_input in tensors else tensors

    def style(self, statistics: Tensor, feed: Feed) -> Tensor:
        """For text, length is much of the style, and the tokens' statistics hardly show it."""
        if self.kind != "text" or isinstance(feed.tensors, Tensor):
            return statistics
        tokens = feed.tensors.get(MASK, torch.ones_like(feed.main)).sum(dim=1, keepdim=True)
        return torch.cat([statistics, tokens.clamp_min(1).log().to(statistics)], dim=1)

    def probe(self) -> Items:
        """Synthetic raw inputs, whose features show whether the preprocessing has changed."""
        if self.kind == "text":
            return Items("text", ["The 12 quick brown foxes jumped.", "WHERE is my naïve parcel?!"])
        ramp = np.sin(np.sqrt(np.arange(96 * 128 * 3, dtype=np.float32)) * 7)
        if self.kind == "audio":
            return Items("audio", [Clip(ramp[:16_000] / 2, 16_000)])
        return Items("image", [Image.fromarray(((ramp + 1) * 127).astype(np.uint8).reshape(96, 128, 3))])
