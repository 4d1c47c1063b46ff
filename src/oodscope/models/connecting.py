"""A model's first meeting with data: choosing an encoder if there is no model, and finding its layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from oodscope.arrays import as_labels
from oodscope.data.batches import Reading, Source
from oodscope.data.items import Items
from oodscope.data.opening import open_data
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.models.adapter import Adapter
from oodscope.models.borrowing import placement
from oodscope.models.extractor import Extractor
from oodscope.models.fingerprint import Probe
from oodscope.models.layers import Layers
from oodscope.models.normalize import Normalize
from oodscope.models.observing import first_batch, joined_features, observe
from oodscope.models.opening import adapter_for
from oodscope.models.pretrained.loading import DEFAULT_ENCODERS
from oodscope.models.tracing import CONVOLUTIONS


@dataclass(frozen=True)
class Options:
    """Those of `fit` that concern the model."""

    preprocess: Any = None
    embedding_layer: str | None = None
    style_layer: str | None = None
    image_size: int | tuple[int, int] | None = None
    batch_size: int | None = None
    device: str | None = None
    classes: Sequence[object] | None = None
    needs_embedding: bool = True
    needs_gradients: bool = False
    layers: Layers = ()


@dataclass(frozen=True)
class Connection:
    source: Source
    reading: Reading
    """For more data of the same kind."""
    extractor: Extractor | None
    probe: Probe | None


def connect(model: Any, data: Any, options: Options, what: str) -> Connection:
    plain = options.image_size is not None or options.needs_gradients
    adapter = None if model is None else adapter_for(model, options.preprocess, options.device, plain=plain)
    source = open_data(data, first_reading(adapter, options))
    inputs = first_batch(source, what).inputs
    if adapter is None and isinstance(inputs, Items) and inputs.kind in DEFAULT_ENCODERS:
        adapter = adapter_for(DEFAULT_ENCODERS[inputs.kind], options.preprocess, options.device, plain=plain)
    reading = first_reading(adapter, options)
    reading = replace(reading, columns=source.columns, classes=reading.classes or source.classes or ())
    if adapter is None:
        if (options.preprocess, options.embedding_layer, options.style_layer) != (None, None, None):
            raise OodscopeError("Preprocessing and layer names need a model. Pass one, or leave them out.")
        return Connection(source, reading, None, None)
    if isinstance(inputs, Features):
        raise OodscopeError(f"The {what} holds stored features, not inputs. Leave the model out (pass None).")
    extractor = Extractor.examining(
        adapter, inputs, options.embedding_layer, options.style_layer, options.needs_embedding, options.layers
    )
    probe = Probe.like(inputs)
    return Connection(source, probe.reading(reading), extractor, probe)


def first_reading(adapter: Adapter | None, options: Options) -> Reading:
    size = (options.image_size,) * 2 if isinstance(options.image_size, int) else options.image_size
    if size is not None and (len(size) != 2 or min(size) < 1):
        raise OodscopeError(f"The image size must be positive, one number or (height, width), not {size}.")
    classes = () if options.classes is None else tuple(as_labels(options.classes).astype(str).tolist())
    if adapter is None:
        return Reading(options.batch_size, size=size, classes=classes)
    first = next((module for module in adapter.model.modules() if isinstance(module, CONVOLUTIONS)), None)
    # Other preprocessing may change the channels, and then the first layer says nothing of the files.
    direct = adapter.kind == "tensor" and (adapter.preprocess is None or isinstance(adapter.preprocess, Normalize))
    channels = first.in_channels if direct and first is not None and first.in_channels in (1, 3) else None
    if adapter.image_shape is not None:
        channels, size = adapter.image_shape[0], size or (adapter.image_shape[1], adapter.image_shape[2])
    device = placement(adapter.model)[0].type
    return Reading(options.batch_size, device, adapter.kind, channels, size, classes=classes, columns=adapter.columns)


def extract(
    model: Any,
    data: Any,
    *,
    layers: Layers = "input-and-stages",
    preprocess: Any = None,
    embedding_layer: str | None = None,
    style_layer: str | None = None,
    image_size: int | tuple[int, int] | None = None,
    batch_size: int | None = None,
    device: str | None = None,
) -> Features:
    """The embedding, logits, head and style statistics of `data`, from one forward pass.

    `layers` adds inner layers, averaged over positions, to `Features.layers`: "stages" (the stem and each
    stage), "input-and-stages" (also the input, if that is a few columns; what `auto` reads), "late" (the last
    blocks), "all", "none" or module names. `Features.levels` gives them with the embedding, which stands for the
    last block. The other arguments are those of `fit`. An invalid input keeps its row, filled with NaN. The
    result is on the CPU.
    """
    options = Options(preprocess, embedding_layer, style_layer, image_size, batch_size, device, layers=layers)
    met = connect(model, data, options, "data")
    return joined_features(observe(met.extractor, met.source, "Extracting"), met.source.classes)
