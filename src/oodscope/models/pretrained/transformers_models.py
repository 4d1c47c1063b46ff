"""Hugging Face transformers: classifiers as their pipelines run them, and any other model as an encoder."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.data.items import Clip, Items, Kind
from oodscope.errors import OodscopeError
from oodscope.models.adapter import Feed, Row, position_weights
from oodscope.models.pretrained.base import Pretrained

KINDS: dict[str, Kind] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}
PROCESSORS = {"text": "AutoTokenizer", "image": "AutoImageProcessor", "audio": "AutoFeatureExtractor"}
CLASSIFIER_ENDINGS = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification", "WithTeacher")
LONGEST_TEXT = 2048  # tokens, for a model that states no limit


def is_classifier(class_name: str) -> bool:
    return class_name.endswith(CLASSIFIER_ENDINGS)


class Transformers(Pretrained):
    def __init__(self, model: Any, processor: Any = None, origin: str | None = None) -> None:
        """With no `processor`, the one saved with the model at `origin` is opened when first needed."""
        self.is_encoder = not any(is_classifier(kind.__name__) for kind in type(model).__mro__)
        self._origin = origin or model.name_or_path or model.config.name_or_path
        if self.is_encoder:
            model = model.get_encoder() if hasattr(model.base_model, "decoder") else model.base_model
        else:
            labels = model.config.id2label
            self.classes = tuple(str(labels[index]) for index in sorted(labels)) if len(labels) > 1 else None
        super().__init__(model)
        if model.main_input_name not in KINDS:
            raise OodscopeError(f"{type(model).__name__} takes no text, images or audio. Choose another model.")
        self.main_input, self.kind = model.main_input_name, KINDS[model.main_input_name]
        self._config, self._given_processor = model.config, processor
        if self.kind == "text":
            self.padding_token = getattr(model.config, "pad_token_id", None)

    @cached_property
    def _processor(self) -> Any:
        if self._given_processor is not None:
            return self._given_processor
        import transformers

        try:
            if not self._origin:
                raise OSError("it was not loaded by name")
            processor = getattr(transformers, PROCESSORS[self.kind]).from_pretrained(
                self._origin, trust_remote_code=False
            )
            if self.kind == "text" and len(processor) <= len(processor.all_special_ids):
                raise OSError("no vocabulary is saved with it")
        except (OSError, ValueError, TypeError) as error:
            raise OodscopeError(
                f"Cannot open the model's own preprocessing ({error}). Save its tokenizer or processor in the "
                "model's folder, or pass it as preprocess=."
            ) from error
        return processor

    def encode(self, items: Items) -> list[Row]:
        processor = self._processor
        if self.kind != "text":
            return super().encode(items)
        positions = getattr(self._config, "max_position_embeddings", LONGEST_TEXT)
        longest = processor.model_max_length if processor.model_max_length <= positions else positions - 2
        encoded = processor(items.values, truncation=True, max_length=longest, return_attention_mask=True)
        return [{name: torch.tensor(rows[index]) for name, rows in encoded.items()} for index in range(len(items))]

    def encode_one(self, item: Any) -> Row:
        if self.kind == "image":
            return {self.main_input: self._processor(images=item, return_tensors="pt")[self.main_input][0]}
        extractor = getattr(self._processor, "feature_extractor", self._processor)
        samples, rate, options = resampled(item, extractor.sampling_rate), extractor.sampling_rate, {}
        if self._config.model_type == "whisper":
            # Its encoder alone needs no 30 s of padding, which would cost thirty times a short clip's work.
            seconds = min(30, math.ceil(len(samples) / rate)) if self.is_encoder else 30
            options = {"max_length": seconds * rate, "return_attention_mask": True}
        encoded = extractor(samples, sampling_rate=rate, return_tensors="pt", **options)
        return {name: values[0] for name, values in encoded.items()}

    def run(self, feed: Feed) -> Any:
        output = super().run(feed)
        if not self.is_encoder:
            return output
        if self.kind == "image" and getattr(output, "pooler_output", None) is not None and not self._has_dense_pooler:
            return output.pooler_output.flatten(1)
        states = output if isinstance(output, Tensor) else output.last_hidden_state
        if self.kind == "image":
            return states.mean(dim=(2, 3)) if states.ndim == 4 else states[:, 0]
        return (position_weights(feed.filled, states.mT) @ states.float())[:, 0]

    @property
    def _has_dense_pooler(self) -> bool:
        """ViT's is a layer that many checkpoints leave untrained."""
        return hasattr(getattr(self.model, "pooler", None), "dense")

    def _forward(self, tensors: Tensor | Row) -> Any:
        assert not isinstance(tensors, Tensor)
        if self._config.model_type != "whisper":
            return super()._forward(tensors)
        features = tensors[self.main_input]  # its mask serves only the pooling here
        return _whisper_states(self.model, features) if self.is_encoder else self.model(features)


def _whisper_states(encoder: Any, features: Tensor) -> Any:
    """The encoder's forward pass without its demand for exactly 30 s."""
    states: Tensor = nn.functional.gelu(encoder.conv2(nn.functional.gelu(encoder.conv1(features)))).mT
    states = states + encoder.embed_positions.weight[: states.shape[1]]
    for layer in encoder.layers:
        states = layer(states, None)
    return encoder.layer_norm(states)


def resampled(clip: Clip, rate: int) -> np.ndarray[Any, Any]:
    """At least 0.1 s long, which every model's first layers can take."""
    from scipy.signal import resample_poly

    samples = clip.samples if clip.rate == rate else resample_poly(clip.samples, rate, clip.rate).astype(np.float32)
    return np.pad(samples, (0, max(0, rate // 10 - len(samples))))
