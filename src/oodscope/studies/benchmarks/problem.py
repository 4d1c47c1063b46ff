"""`Problem`: a benchmark's data, and how its models are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from oodscope.errors import OodscopeError
from oodscope.models.networks import Network
from oodscope.recipes.base import Recipe
from oodscope.studies.lab import Lab

KNOWN = "known"


@dataclass(frozen=True)
class Problem:
    title: str
    note: str
    train: Any
    holdout: Any
    """May be None. Each set is data in any form that `fit` takes."""
    pool: Mapping[str, Any]
    """The in-distribution test sets: the known one, then the shifted ones."""
    novel: Mapping[str, Any]
    model: Any
    training: Mapping[str, Any] | None
    """Options of `oodscope.train`; None for a model that is trained already."""
    fine_tuning: Mapping[str, Any]
    """What changes in those for a recipe that starts from a trained model."""
    extraction: Mapping[str, Any] = field(default_factory=dict)
    """Options of `oodscope.extract`."""
    top_layer: str | None = None
    outliers: Any = None
    record: Mapping[str, Any] = field(default_factory=dict)
    """Where the model and the sets come from, if not from the catalogue."""
    whole_known: Any = None
    """All of the known set, for its accuracy, where the pool has only a part."""

    def model_for(self, lab: Lab, recipes: Sequence[Recipe], seed: int) -> Any:
        """Trained with the recipes. The plain model is the teacher, and the start of any fine-tuning."""
        plain = all(each.name == "plain" for each in recipes)
        if plain and self.training is None:
            return self.model
        if not isinstance(self.model, Network | nn.Module):
            raise OodscopeError("Training needs a reference network, a saved model or MODULE:CALLABLE as the model.")
        start, settings = self.model, {**self.extraction, **(self.training or {}), "seed": seed}
        if not plain and (self.training is None or any(each.fine_tunes for each in recipes)):
            start, settings = self.model_for(lab, [], seed), {**settings, **self.fine_tuning}
        takes = {name for each in recipes for name in each.takes}
        settings |= {"teacher": self.model_for(lab, [], seed)} if "teacher" in takes else {}
        settings |= {"outliers": self.outliers} if "outliers" in takes else {}
        return lab.train(start, self.train, "plain" if plain else recipes, **settings)
