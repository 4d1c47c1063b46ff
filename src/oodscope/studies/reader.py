"""`Reader`: a model's features of any data, extracted once."""

from dataclasses import replace
from typing import Any

from oodscope.data.opening import open_data
from oodscope.data.sharing import Dealt
from oodscope.features import Features
from oodscope.models.connecting import Connection
from oodscope.models.observing import first_batch, joined_features, observe
from oodscope.processes import Team
from oodscope.studies.cache import Cache, digest


class Reader:
    """Every set is read like the data that the model first met: at its image size, and by its columns."""

    def __init__(self, met: Connection, cache: Cache, team: Team) -> None:
        self.met, self._cache, self._team = met, cache, team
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
        team = self._team
        with self._cache.slot("features", self.key(data), team=team) as path:
            if not path.exists():
                source = open_data(Dealt(data, team.rank, team.size), self.met.reading)
                first_batch(source, what)
                own = observe(self.met.extractor, source, f"Reading the {what}")
                batches = team.in_turn(replace(seen.require_valid(what), inputs=None) for seen in own)
                if team.leads:
                    joined_features(batches, source.classes).save(path)
                team.wait()
            return Features.load(path)
