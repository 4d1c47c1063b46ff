"""The confidence loss and joint GAN training (Lee et al., arXiv:1711.09325), on CIFAR-10."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oodscope.guard.fitting import fit
from oodscope.models.saved import TrainedModel
from oodscope.recipes.joint_gan import JointGan
from oodscope.report.page import Section
from oodscope.report.plots import Chart, data_url
from oodscope.studies.lab import Lab
from oodscope.studies.papers import _exposure as exposure
from oodscope.studies.papers._exposure import Figures, Setting, change, verdict
from oodscope.studies.report import Claim, Report

PLAIN, CONTROL, CONFIDENCE, GAN = "Plain", "Plain, fine-tuned", "Confidence loss", "Joint GAN"
ON_SVHN, SEEN = "Confidence loss on SVHN", "SVHN, seen"
MAHALANOBIS = f"{PLAIN}, mahalanobis-full"
GANS: dict[str, dict[str, Any]] = {"paper": {"width": 64}, "small": {"width": 16, "rate": 1e-3}}
SEEDS = {"paper": 3, "small": 1}
SHORT_EPOCHS = 3  # enough to learn a single set of outliers


def run(lab: Lab) -> Report:
    setting, seeds = Setting(lab, "cifar10", lab.task("cifar10")), lab.seeds(SEEDS[lab.preset])
    gans = [_joint_gan(setting, seed) for seed in seeds]
    scored = exposure.over_seeds([_scored(setting, seed, gan) for seed, (gan, _) in zip(seeds, gans, strict=True)])
    on_svhn = exposure.over_seeds([_on_svhn(setting, seed) for seed in seeds])
    sections = [_comparison(setting, scored), _seen_and_unseen(on_svhn), *_samples(gans[0][1])]
    summary = f"CIFAR-10 is the known data, and figures are percentages. {exposure.PRECAUTIONS}"
    figures = {"comparison": exposure.measured(scored), "svhn_as_outliers": exposure.measured(on_svhn)}
    claims = [*_svhn_claims(on_svhn), *_claims(scored)]
    return Report("The confidence loss and the joint GAN", summary, sections, claims, figures, {"seeds": seeds})


def _trained(setting: Setting, seed: int, **changes: Any) -> TrainedModel:
    """The paper trains from scratch, which the small preset cannot afford."""
    return (setting.trained if setting.lab.preset == "paper" else setting.fine_tuned)(seed, **changes)


def _joint_gan(setting: Setting, seed: int) -> tuple[TrainedModel, Path]:
    """Only training draws the picture, so it is cached like the network."""
    lab, options = setting.lab, GANS[setting.lab.preset]
    with lab.cache.slot("pictures", setting.trained(seed), options, setting.task.fine_tuning, lab.epochs) as slot:
        picture = slot.with_suffix(".svg")
        return _trained(setting, seed, recipe=JointGan(**options, picture=picture)), picture


def _scored(setting: Setting, seed: int, gan: TrainedModel) -> dict[str, Figures]:
    networks = {PLAIN: setting.trained(seed)}
    if setting.lab.preset == "paper":
        networks[CONFIDENCE] = setting.trained(seed, recipe="confidence-loss", outliers=setting.outliers)
    else:  # outlier exposure is the confidence loss with β = 0.5, and the study of soft labels trains it anyway
        networks |= {CONTROL: setting.fine_tuned(seed), CONFIDENCE: setting.exposed(seed)}
    results = {}
    for name, model in (networks | {GAN: gan}).items():
        accuracy = {"accuracy": setting.by_softmax(model)["accuracy"]}
        for detector in ("msp", "odin", *(("mahalanobis", "mahalanobis-full") if name == PLAIN else ())):
            results[f"{name}, {detector}"] = _detected(setting, model, detector) | accuracy
    return results


def _detected(setting: Setting, model: TrainedModel, detector: str) -> Figures:
    train, holdout, (images, _) = setting.lab.split(setting.task)
    tuning = setting.spare_outliers if detector in ("odin", "mahalanobis-full") else None
    rows = slice(None if "mahalanobis" in detector else 256)  # the other scores learn nothing from the training data
    guard = fit(model, (train[0][rows], train[1][rows]), holdout, detector, outliers=tuning)
    novel = {name: guard.check(each).score for name, each in setting.novel.items()}
    return exposure.detection(guard.check(images[: setting.task.test_rows]).score, novel)


def _on_svhn(setting: Setting, seed: int) -> dict[str, Figures]:
    """The paper's Table 1, where other images of the outliers' own set are among the test sets."""
    outliers, seen = setting.novel["SVHN"].tensor_split(2)
    novel = {SEEN: seen, "Tiny ImageNet": setting.images("tin"), "Places": setting.novel["Places"]}
    length = {} if setting.lab.preset == "paper" else {"epochs": SHORT_EPOCHS}
    model = _trained(setting, seed, recipe="confidence-loss", outliers=outliers, **length)
    return {PLAIN: setting.by_softmax(setting.trained(seed), novel), ON_SVHN: setting.by_softmax(model, novel)}


def _svhn_claims(results: dict[str, Figures]) -> Iterator[Claim]:
    before, after = ({name: each[f"tnr95 {name}"] for name in (SEEN, "Tiny ImageNet")} for each in results.values())
    seen, unseen = (after[name] - before[name] for name in before)
    yield Claim(
        "Trained on SVHN as outliers, the confidence loss rejects other SVHN images",
        f"TNR95 {change(before[SEEN], after[SEEN])}",
        verdict(seen, results.values()),
        "13.7 → 99.8",
    )
    yield Claim(
        "Little of that gain (under a quarter) carries over to Tiny ImageNet",
        f"TNR95 {change(before['Tiny ImageNet'], after['Tiny ImageNet'])}",
        verdict(seen / 4 - unseen, results.values()),
        "13.6 → 10.1",
    )
    plain, trained = (each["accuracy"] for each in results.values())
    yield Claim(
        "It keeps the accuracy (within two points)",
        f"Accuracy {change(plain, trained)}",
        verdict(trained - plain + 0.02, results.values()),
        "80.14 → 80.56",
    )


def _claims(results: dict[str, Figures]) -> Iterator[Claim]:
    baseline = CONTROL if f"{CONTROL}, msp" in results else PLAIN
    contests = {}
    for method, name in ((CONFIDENCE, "the confidence loss"), (GAN, "the joint GAN")):
        for detector in ("msp", "odin"):
            text = f"Scored by {detector}, {name} beats plain training on unseen sets"
            contests[text] = f"{baseline}, {detector}", f"{method}, {detector}"
        better = max((f"{method}, msp", f"{method}, odin"), key=lambda row: results[row]["auroc"][:, 0].mean())
        contests[f"Mahalanobis on the plain network beats {name}, under its better score"] = better, MAHALANOBIS
    for text, (loser, winner) in contests.items():
        before, after = results[loser]["auroc"], results[winner]["auroc"]
        yield Claim(text, f"Mean AUROC {change(before, after)}", verdict(after - before, results.values()))


def _comparison(setting: Setting, results: dict[str, Figures]) -> Section:
    columns = {"Accuracy": "accuracy", "Mean AUROC": "auroc", "Mean TNR95": "tnr95"}
    columns |= {name: f"auroc {name}" for name in setting.novel}
    note = (
        "The sets' own columns are AUROC. The confidence loss trains on Tiny ImageNet, and the joint GAN on no "
        "outliers. odin and mahalanobis-full are tuned on other Tiny ImageNet images, never on a test set."
    )
    return Section("Training methods and detectors", [exposure.table("Unseen novel sets", results, columns, note)])


def _seen_and_unseen(results: dict[str, Figures]) -> Section:
    sets = [name.removeprefix("tnr95 ") for name in results[PLAIN] if name.startswith("tnr95 ")]
    note = "Scored by msp. Half of SVHN is trained on, and the other half tested. Places is a substitute for LSUN."
    tables = [
        exposure.table(title, results, {name: f"{metric} {name}" for name in sets}, note)
        for title, metric in (("TNR95", "tnr95"), ("Detection accuracy", "detection_accuracy"))
    ]
    return Section("SVHN as the outliers", tables)


def _samples(picture: Path) -> list[Section]:
    if not picture.exists():  # removed from the cache, while the network was kept
        return []
    caption = "What the first seed's generator makes at the end of training, beside training images."
    chart = Chart("Boundary samples", caption, data_url("image/svg+xml", picture.read_bytes()))
    return [Section("The joint GAN's samples", charts=[chart])]
