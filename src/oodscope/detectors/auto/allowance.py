"""The allowance for style: a restyled input may score higher than an ordinary one before it counts as novel.

Scores from the top of the ordinary range up to what restyled inputs reach are squeezed into the top of the
ordinary range; higher ones stay as they are. Nothing is reordered within one style, and thresholds are set
afterwards, so the promise holds.
"""

import torch
from torch import Tensor

KNEE, TOP = 0.9, 0.94  # of ordinary scores: just below the threshold at the usual false-alarm rate
UNUSUAL_STYLE = 0.95  # of ordinary style scores, from where the allowance grows
FULL_STYLE = 0.6  # of the style scores of restyled inputs, where it is granted in full


def fit_allowance(scores: Tensor, styles: Tensor, restyled_styles: Tensor, limit: Tensor) -> Tensor:
    """From ordinary rows' scores and style scores. `limit` is the most that a restyled input may score.

    It is empty where restyled inputs need none.
    """
    knee, top = scores.quantile(KNEE), scores.quantile(TOP)
    if not limit > top > knee:
        return scores.new_zeros(0)
    start = styles.quantile(UNUSUAL_STYLE)
    unit = (start - styles.median()).clamp_min(1e-6)
    reach = ((restyled_styles.quantile(FULL_STYLE) - start) / unit).clamp_min(1).log1p()
    return torch.stack([knee, top - knee, limit - top, start, unit, reach])


def allowed(scores: Tensor, styles: Tensor, allowance: Tensor) -> Tensor:
    knee, room, most, start, unit, reach = allowance.unbind()
    granted = most * (((styles - start) / unit).clamp_min(0).log1p() / reach).clamp_max(1)
    above, span = scores - knee, room + granted
    rising, falling = above / span, 1 - (above - span) / room
    return scores - granted * rising.minimum(falling).clamp_min(0)
