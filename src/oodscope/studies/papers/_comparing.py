"""How far an AUROC depends on its test sets, and the claim that one detector ranks better than another."""

import math
from collections.abc import Sequence

from oodscope.metrics.intervals import Z
from oodscope.metrics.ranking import Ranking
from oodscope.studies.report import Claim, judge, spread


def auroc_margin(ranking: Ranking) -> float:
    """Half the width of DeLong's 95% interval."""
    return Z * math.sqrt(ranking.tally.auroc_variance())


def higher_auroc(text: str, better: Sequence[Ranking], worse: Sequence[Ranking], published: str) -> Claim:
    """Each has one ranking a run. The margin takes their errors as independent, which overstates it."""
    ours, theirs = ([each.auroc for each in runs] for runs in (better, worse))
    margin = math.hypot(auroc_margin(better[0]), auroc_margin(worse[0]))
    verdict = judge([a - b for a, b in zip(ours, theirs, strict=True)], margin)
    return Claim(text, f"{spread(ours)} against {spread(theirs)}", verdict, published)
