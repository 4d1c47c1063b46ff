"""Features on a plane, for the studies' pictures."""

from sklearn.manifold import TSNE
from torch import Tensor

from oodscope.arrays import Array, as_array


def tsne(rows: Tensor) -> Array:
    """N×2 points, of which near ones are near in `rows` (van der Maaten & Hinton 2008)."""
    points: Array = TSNE(perplexity=min(30, len(rows) / 4), max_iter=500, random_state=0).fit_transform(as_array(rows))
    return points
