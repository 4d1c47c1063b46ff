"""`RobustClassifier`: the audit's ensemble with its model, for raw inputs, and its file."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO, Self

import numpy as np

from oodscope import storage
from oodscope.arrays import Array, as_array
from oodscope.data.batches import Columns, Reading
from oodscope.data.opening import open_data
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.guard.attachment import Attachment
from oodscope.guard.writing import write_columns
from oodscope.label_noise.ensemble import Ensemble
from oodscope.models.observing import Observation, first_batch, observe
from oodscope.soundness import rehearse, require, require_types


@dataclass(eq=False, repr=False)
class RobustClassifier:
    """Takes the place of a model's own head. Made by `oodscope.audit`, or by `RobustClassifier.load`."""

    classes: Array
    """The labels that it can give, as the data had them: numbers or names."""
    names: Array
    """What they are called in a CSV."""
    ensemble: Ensemble
    attachment: Attachment | None
    """None where it was fitted on stored features."""
    columns: Columns | None

    def predict(self, inputs: Any, *, batch_size: int | None = None) -> Array:
        """Each input's label. An invalid input gets "" or −1."""
        return np.concatenate(
            [self._columns(seen, self.classes)["label"] for seen in self._observe(inputs, batch_size)]
        )

    def probabilities(self, inputs: Any, *, batch_size: int | None = None) -> Array:
        """Inputs × `classes`, and NaN for an invalid input. They are not calibrated."""
        return np.concatenate([self._probabilities(seen) for seen in self._observe(inputs, batch_size)])

    def write_csv(self, inputs: Any, target: storage.PathLike | BinaryIO, *, batch_size: int | None = None) -> int:
        """Write each input's name and label, batch by batch, and return how many were invalid."""
        invalid = 0

        def batches() -> Iterator[dict[str, Array]]:
            nonlocal invalid
            for seen in self._observe(inputs, batch_size):
                invalid += len(seen.invalid)
                yield self._columns(seen, self.names)

        write_columns(batches(), target)
        return invalid

    def __repr__(self) -> str:
        return f"RobustClassifier({len(self.classes)} classes, levels {list(self.ensemble.heads)})"

    def save(self, path: storage.PathLike) -> None:
        """Write one safetensors file, which holds neither the model nor any training row."""
        levels, tensors = self.ensemble.export()
        columns = self.columns and asdict(self.columns)
        content = {"classes": self.classes.tolist(), "names": self.names.tolist(), "levels": levels, "columns": columns}
        if self.attachment is not None:
            content["model"] = self.attachment.export()
            tensors |= storage.nest("model", self.attachment.response)
        storage.write_tensors(path, "classifier", content, tensors)

    @classmethod
    def load(
        cls, path: storage.PathLike, model: Any = None, *, preprocess: Any = None, device: str | None = None
    ) -> Self:
        """Open a saved classifier for the model it was fitted on. The arguments are those of `oodscope.load`."""
        with storage.reading_tensors(path, "classifier") as (content, tensors):
            attached = "model" in content
            classifier = cls(
                np.array(content["classes"]),
                np.array(content["names"]),
                Ensemble.restore(content["levels"], tensors),
                Attachment.restore(content["model"], storage.unnest("model", tensors)) if attached else None,
                content["columns"] and Columns(**content["columns"]),
            )
            classifier._inspect()
        if classifier.attachment is not None:
            classifier.attachment.connect(model, preprocess, device)
        elif model is not None:
            raise OodscopeError("This classifier was fitted on stored features. Open it without a model.")
        return classifier

    def _inspect(self) -> None:
        require_types(self)
        heads = self.ensemble.heads
        shapes = {self.classes.shape, self.names.shape, *(head.weight.shape[:1] for head in heads.values())}
        require(len(shapes) == 1 and {self.classes.dtype.kind, self.names.dtype.kind} <= {"i", "U"}, "classes")
        require(all(part.isfinite().all() for part in self.ensemble.export()[1].values()), "weights")
        rehearse(self.predict, {f"layers.{name}": head.weight.shape[1] for name, head in heads.items()})

    def _observe(self, inputs: Any, batch_size: int | None) -> Iterator[Observation]:
        extractor = None if self.attachment is None else self.attachment.extractor()
        reading = Reading(batch_size, labels=False, columns=self.columns)
        source = open_data(inputs, reading if self.attachment is None else self.attachment.reading(reading))
        stored = isinstance(first_batch(source, "data to classify").inputs, Features)
        if self.attachment is not None and extractor is None and not stored:
            raise OodscopeError(
                "This classifier needs its model for raw inputs. Open it with RobustClassifier.load(path, model), "
                "or name the model with --model."
            )
        return observe(extractor, source, "Classifying")

    def _probabilities(self, seen: Observation) -> Array:
        chances = as_array(self.ensemble.probabilities(seen.features))
        chances[list(seen.invalid)] = np.nan
        return chances

    def _columns(self, seen: Observation, classes: Array) -> dict[str, Array]:
        chances = self._probabilities(seen)
        labels = classes[chances.argmax(axis=1)]
        labels[list(seen.invalid)] = "" if labels.dtype.kind == "U" else -1
        reasons = np.array([seen.invalid.get(row, "") for row in range(len(seen))])
        return {"input": seen.names, "label": labels, "probability": chances.max(axis=1), "reason": reasons}
