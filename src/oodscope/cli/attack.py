from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from oodscope.cli import shared

ATTACK_HELP = "fgsm, bim, deepfool or cw; repeatable, and all four by default. With options: bim,epsilon=0.03."
NOISE_HELP = "The noisy copies' deviation, as a share of the inputs' range; or `matched` to each attack's size."


def attack(
    guards: Annotated[list[Path], typer.Argument(metavar="GUARD...", help="One or more guards of the same model.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Ordinary test images, or a NumPy file.")],
    model: shared.Model = None,
    weights: shared.Weights = None,
    preprocess: shared.Function = None,
    attacks: Annotated[list[str] | None, typer.Option("--attack", help=ATTACK_HELP)] = None,
    noise: Annotated[str, typer.Option(help=NOISE_HELP)] = "0.01",
    json: Annotated[Path | None, typer.Option(help="Write every figure here, as JSON.")] = None,
    input_column: shared.InputColumn = None,
    label_column: shared.LabelColumn = None,
    no_labels: shared.NoLabels = False,
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
    seed: Annotated[int, typer.Option(min=0, help="For the noise.")] = 0,
) -> None:
    """Attack the classifier, and measure how well guards notice. The attacks do not aim at the guards."""
    shared.check_outputs([json], [*guards, data, model, weights])

    import oodscope
    from oodscope.perturb.attacks import ATTACKS

    deviation: Any = noise
    with suppress(ValueError):
        deviation = float(noise)
    evaluation = oodscope.evaluate_attacks(
        {str(path): shared.open_guard(path, model, weights, preprocess, device) for path in guards},
        shared.data_reader(input_column, label_column, no_labels, None, None, None)(data),
        attacks or list(ATTACKS),
        noise=deviation,
        batch_size=batch_size,
        seed=seed,
    )
    shared.show(evaluation.tables())
    if json is not None:
        evaluation.write_json(json)
        shared.say(f"Saved {json}")
