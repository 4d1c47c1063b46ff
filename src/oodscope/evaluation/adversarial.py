"""`evaluate_attacks`: how well guards tell attacked inputs from clean and noisy ones."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodscope import options, storage
from oodscope.arrays import as_array
from oodscope.errors import OodscopeError
from oodscope.evaluation.attacking import TENSORS_ONLY, USUAL_NOISE, Noise, Triples
from oodscope.guard.findings import Findings
from oodscope.guard.guard import Guard
from oodscope.guard.holdout import hashes_of
from oodscope.metrics.ranking import Ranking, evaluate_scores
from oodscope.perturb.attacks import ATTACKS, named_attack, require_gradients
from oodscope.report.tables import Table, percent, with_interval

COPIES = ("clean", "noisy", "attacked")
CAVEAT = "The attacks aim at the classifier alone. Nothing here covers an attacker who also targets the detector."


@dataclass(frozen=True)
class Detection:
    """One guard's results on the kept triples of one attack."""

    ranking: Ranking
    """Of the novelty score, with the clean and noisy copies as ID."""
    novel: dict[str, float]
    """The share of each kind of copy that is called novel."""
    flagged: dict[str, float]
    """The share that is called anything but known."""

    @classmethod
    def of(cls, found: Mapping[str, Findings]) -> "Detection":
        ordinary = np.concatenate([found["clean"].score, found["noisy"].score])
        return cls(
            evaluate_scores(*(np.nan_to_num(scores, nan=np.inf) for scores in (ordinary, found["attacked"].score))),
            {copy: float((each.verdict == "novel").mean()) for copy, each in found.items()},
            {copy: float((each.verdict != "known").mean()) for copy, each in found.items()},
        )


@dataclass(frozen=True)
class AttackOutcome:
    accuracy: dict[str, float]
    """Of the classifier on each kind of copy. An input that it gets wrong when clean counts as wrong in all."""
    triples: int
    distance: float | None
    """The median L2 length of the kept attacks, in shares of the inputs' range."""
    guards: dict[str, Detection]
    """Empty if no triple was kept."""


@dataclass(frozen=True, repr=False)
class AttackEvaluation:
    """To read as attributes, print, or write as JSON."""

    rows: int
    left_out: int
    """Further rows, which a guard was fitted, tuned or calibrated on."""
    noise: Noise
    attacks: dict[str, AttackOutcome]

    def tables(self) -> list[Table]:
        strength = [
            (name, *map(percent, each.accuracy.values()), f"{each.triples:,}", f"{each.distance or 0:.3g}")
            for name, each in self.attacks.items()
        ]
        detection = [
            (
                name,
                guard,
                with_interval(found.ranking.auroc, found.ranking.auroc_interval),
                *(f"{percent(found.novel[copy])} / {percent(found.flagged[copy])}" for copy in COPIES),
            )
            for name, each in self.attacks.items()
            for guard, found in each.guards.items()
        ]
        kept = (
            f"Of {self.rows:,} inputs, a triple is kept where the clean and noisy copies are classified rightly and "
            f"the attacked one is not. The noise's deviation is {self.noise}."
        ) + (f" {self.left_out:,} other inputs were left out, as a guard had seen them." if self.left_out else "")
        shares = f"Percent of each kind of copy called novel / called novel or shifted. {CAVEAT}"
        return [
            Table("Accuracy under attack", ("Attack", *COPIES, "Triples", "Median L2"), strength, kept),
            Table("Detection", ("Attack", "Guard", "AUROC", *COPIES), detection, shares, text_columns=2),
        ]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.tables()))

    def __repr__(self) -> str:
        return f"AttackEvaluation(attacks={list(self.attacks)})"

    def to_dict(self) -> storage.Json:
        def figures(found: Detection) -> storage.Json:
            interval = {"auroc_interval": found.ranking.auroc_interval}
            return found.ranking.figures | interval | {"novel": found.novel, "flagged": found.flagged}

        attacks = {
            name: vars(each) | {"guards": {guard: figures(found) for guard, found in each.guards.items()}}
            for name, each in self.attacks.items()
        }
        return {"rows": self.rows, "left_out": self.left_out, "noise": self.noise, "attacks": attacks}

    def write_json(self, path: storage.PathLike) -> None:
        storage.write_json(path, self.to_dict())


@dataclass
class _Tally:
    right: Counter[str] = field(default_factory=Counter)
    distances: list[float] = field(default_factory=list)
    found: defaultdict[tuple[str, str], list[Findings]] = field(default_factory=lambda: defaultdict(list))

    def add(
        self, triples: Triples, guards: Mapping[str, Guard], when_clean: Mapping[str, Findings], span: float
    ) -> None:
        """`when_clean` is what each guard found in the clean copies, which all attacks share."""
        withstood = len(triples.clean), int(triples.withstood_noise.sum()), int(triples.withstood_attack.sum())
        self.right.update(dict(zip(COPIES, withstood, strict=True)))
        clean, noisy, attacked = triples.kept()
        if len(clean):
            self.distances += ((attacked - clean).flatten(1).norm(dim=1) / span).tolist()
            for name, guard in guards.items():
                self.found[name, "clean"].append(when_clean[name][as_array(triples.counted)])
                self.found[name, "noisy"].append(guard.check(noisy))
                self.found[name, "attacked"].append(guard.check(attacked))

    def outcome(self, rows: int) -> AttackOutcome:
        guards = {
            name: Detection.of({copy: Findings.concatenate(self.found[name, copy]) for copy in COPIES})
            for name in dict.fromkeys(name for name, _ in self.found)
        }
        distance = float(np.median(self.distances)) if self.distances else None
        return AttackOutcome({copy: self.right[copy] / rows for copy in COPIES}, len(self.distances), distance, guards)


def evaluate_attacks(
    guard: Guard | Mapping[str, Guard],
    data: Any,
    attacks: str | Sequence[str] = tuple(ATTACKS),
    *,
    noise: Noise = USUAL_NOISE,
    batch_size: int | None = None,
    seed: int = 0,
) -> AttackEvaluation:
    """Attack the guard's classifier, and measure how well the guard tells those inputs from clean and noisy ones.

    The attacks do not aim at the guard, so the result says nothing of an attacker who does.

    Args:
        guard: a guard with its model, or several of one model by name.
        data: ordinary inputs that neither has seen. Without labels, the model's answers count as right.
        attacks: from "fgsm", "bim", "deepfool" and "cw", with any options: "bim,epsilon=0.03,steps=20".
        noise: the noisy copies' deviation as a share of the inputs' range, or "matched" to each attack's size.
        seed: for the noise.
    """
    guards = dict(guard) if isinstance(guard, Mapping) else {guard.detector.name: guard}
    parsed = {text: options.parse(text) for text in ([attacks] if isinstance(attacks, str) else attacks)}
    runs = {text: named_attack(name, **settings) for text, (name, settings) in parsed.items()}
    noise = noise if noise == "matched" else options.number(noise, 'Unless "matched", the noise', 0, 1)
    if not runs or len({each.attachment and each.attachment.weights for each in guards.values()}) != 1:
        raise OodscopeError("Give at least one attack, and one guard or several that were fitted on the same model.")
    first = next(iter(guards.values()))
    if (model := first.view()) is None or not first.class_order.names:
        raise OodscopeError(f"{TENSORS_ONLY} Fit and open the guard with its model.")
    used = np.concatenate([hashes for each in guards.values() for hashes in vars(each.used).values()])
    rows = left_out = 0
    tallies, random = {text: _Tally() for text in runs}, torch.Generator().manual_seed(seed)
    for seen, found in first.stream(data, batch_size=batch_size, labels=True, what="data to attack"):
        seen.require_valid("data to attack")
        if not isinstance(seen.inputs, Tensor):
            raise OodscopeError(TENSORS_ONLY)
        if not seen.start:
            require_gradients(model, seen.inputs)
        truth = found.prediction if seen.labels is None else first.all_classes.encode(seen.labels, "data to attack")
        fresh = ~np.isin(hashes_of(seen), used)
        rows, left_out = rows + int(fresh.sum()), left_out + int((~fresh).sum())
        right = fresh & (truth == found.prediction)
        if not right.any():
            continue
        inputs, classes = seen.inputs[right].to(model.device), torch.from_numpy(truth[right]).to(model.device)
        when_clean = {name: found[right] if each is first else each.check(inputs) for name, each in guards.items()}
        for text, run in runs.items():
            triples = Triples.of(model, inputs, run(model, inputs, classes), classes, noise, random)
            tallies[text].add(triples, guards, when_clean, model.span)
    if left_out > rows:
        raise OodscopeError(
            f"{left_out / (rows + left_out):.0%} of the rows are a guard's own training or holdout rows. Give test "
            "rows that neither it nor the model has seen."
        )
    return AttackEvaluation(rows, left_out, noise, {text: tally.outcome(rows) for text, tally in tallies.items()})
