"""`Reader`: a model's features of any data, extracted once."""

from typing import Any

from oodscope.data.opening import open_data
from oodscope.features import Features
from oodscope.models.connecting import Connection
from oodscope.models.observing import first_batch, joined_features, observe
from oodscope.studies.cache import Cache, digest


class Reader:
    """Every set is read like the data that the model first met: at its image size, and by its columns."""

    def __init__(self, met: Connection, cache: Cache) -> None:
        self.met, self._cache = met, cache
        extractor, reading = met.extractor, met.reading
        model: list[object] = []
        if extractor is not None and met.probe is not None:
            # The response to a synthetic input stands for the model's code and preprocessing.
            model = [extractor.model, extractor.anatomy, extractor.adapter.preprocess, met.probe.response(extractor)]
        self._identity = digest([model, reading.size, reading.channels, reading.columns, reading.classes])

    @property
    def preprocessing(self) -> str:
        """In words, for a report."""
        extractor, reading = self.met.extractor, self.met.reading
        if extractor is None:
            return "none; the data is numbers"
        adapter = extractor.adapter
        if adapter.kind != "tensor":
            return f"that of {adapter.hub_name or 'the pretrained model'}"
        shape = "×".join(map(str, self.met.probe.shape if self.met.probe else ())) or "encoded"
        scale = " in [0, 1]" if reading.size and reading.unit_range else ""
        return f"{shape} inputs{scale}, then {adapter.preprocess or 'nothing'}"

    def key(self, data: object) -> str:
        """Of the model, its preprocessing and the data."""
        return digest([self._identity, data], self.met.reading)

    def __call__(self, data: Any, what: str = "data") -> Features:
        """An invalid input is refused by name."""
        with self._cache.slot("features", self.key(data)) as path:
            if not path.exists():
                source = open_data(data, self.met.reading)
                first_batch(source, what)
                batches = observe(self.met.extractor, source, f"Reading the {what}")
                joined_features((seen.require_valid(what) for seen in batches), source.classes).save(path)
            return Features.load(path)
