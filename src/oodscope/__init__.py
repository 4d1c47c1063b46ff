"""Know when not to trust a PyTorch classifier: calibrated known / shifted / novel verdicts."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oodscope.data.batches import Table as Table
    from oodscope.detectors import Detector as Detector
    from oodscope.detectors import Needs as Needs
    from oodscope.detectors import detector as detector
    from oodscope.detectors import fit_together as fit_together
    from oodscope.detectors.sequences import score_frames as score_frames
    from oodscope.detectors.sequences import score_tokens as score_tokens
    from oodscope.errors import OodscopeError as OodscopeError
    from oodscope.evaluation.adversarial import evaluate_attacks as evaluate_attacks
    from oodscope.evaluation.attacking import attack as attack
    from oodscope.evaluation.evaluate import evaluate as evaluate
    from oodscope.evaluation.review import review as review
    from oodscope.features import Features as Features
    from oodscope.guard.cut import Cut as Cut
    from oodscope.guard.findings import Findings as Findings
    from oodscope.guard.fitting import fit as fit
    from oodscope.guard.guard import Guard as Guard
    from oodscope.guard.guard import load as load
    from oodscope.guard.monitor import Alarm as Alarm
    from oodscope.guard.monitor import Monitor as Monitor
    from oodscope.guard.sharding import Shard as Shard
    from oodscope.label_noise.auditing import audit as audit
    from oodscope.label_noise.classifier import RobustClassifier as RobustClassifier
    from oodscope.label_noise.findings import Audit as Audit
    from oodscope.metrics.mistakes import evaluate_confidence as evaluate_confidence
    from oodscope.metrics.ranking import evaluate_scores as evaluate_scores
    from oodscope.models.connecting import extract as extract
    from oodscope.models.ensemble import Ensemble as Ensemble
    from oodscope.models.networks import network as network
    from oodscope.models.normalize import Normalize as Normalize
    from oodscope.models.saved import load_model as load_model
    from oodscope.recipes import Recipe as Recipe
    from oodscope.recipes import recipe as recipe
    from oodscope.recipes.train import train as train
    from oodscope.training.augment import Augment as Augment

# Names are imported on first use, because importing torch takes seconds and `--help` should not.
_HOMES = {
    "Alarm": "guard.monitor",
    "Audit": "label_noise.findings",
    "Augment": "training.augment",
    "Cut": "guard.cut",
    "Detector": "detectors",
    "Ensemble": "models.ensemble",
    "Features": "features",
    "Findings": "guard.findings",
    "Guard": "guard.guard",
    "Monitor": "guard.monitor",
    "Needs": "detectors",
    "Normalize": "models.normalize",
    "OodscopeError": "errors",
    "Recipe": "recipes",
    "RobustClassifier": "label_noise.classifier",
    "Shard": "guard.sharding",
    "Table": "data.batches",
    "attack": "evaluation.attacking",
    "audit": "label_noise.auditing",
    "detector": "detectors",
    "evaluate": "evaluation.evaluate",
    "evaluate_attacks": "evaluation.adversarial",
    "evaluate_confidence": "metrics.mistakes",
    "evaluate_scores": "metrics.ranking",
    "extract": "models.connecting",
    "fit": "guard.fitting",
    "fit_together": "detectors",
    "load": "guard.guard",
    "load_model": "models.saved",
    "network": "models.networks",
    "recipe": "recipes",
    "review": "evaluation.review",
    "score_frames": "detectors.sequences",
    "score_tokens": "detectors.sequences",
    "train": "recipes.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
