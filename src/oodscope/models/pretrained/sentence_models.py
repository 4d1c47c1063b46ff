"""sentence-transformers models, as text encoders with their own pooling."""

from typing import Any

from torch import Tensor

from oodscope.data.batches import chunks
from oodscope.data.items import Items, encoded_rows
from oodscope.models.adapter import Row
from oodscope.models.pretrained.base import Pretrained

TOKENISED_TOGETHER = 64  # each group is padded to its longest text before the padding is taken off


class Sentences(Pretrained):
    kind, main_input, is_encoder = "text", "input_ids", True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._encoder = model
        self.padding_token = getattr(model.tokenizer, "pad_token_id", None) or 0

    def encode(self, items: Items) -> list[Row]:
        prompt = self._encoder.prompts.get(self._encoder.default_prompt_name) or ""
        batches = chunks((prompt + text for text in items.values), TOKENISED_TOGETHER)
        return [row for texts in batches for row in encoded_rows(self._encoder.preprocess(texts)).values]

    def _forward(self, tensors: Tensor | Row) -> Any:
        assert not isinstance(tensors, Tensor)
        return self.model(dict(tensors))["sentence_embedding"]
