"""A linear probe that tells outliers from ordinary rows."""

import torch
from torch import Tensor

RIDGE = 0.6  # times the number of columns, each of which is standardised
FOLDS = 4


def fit_probe(rows: Tensor, is_outlier: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of a ridge regression, and each row's score under a fit that saw no row of its source.

    Both kinds count equally. A row and its changed copies have one source, so none vouches for another.
    """
    rows = rows.double()
    centre, deviations = rows.mean(dim=0), rows.std(dim=0)
    scale = deviations + deviations.mean() / 10 + 1e-12
    share = is_outlier.double().mean()
    emphasis = (0.5 / share.where(is_outlier, 1 - share)).sqrt()
    standard = ((rows - centre) / scale * emphasis[:, None]).float()
    targets, folds = ((2 * is_outlier - 1) * emphasis).float(), sources % FOLDS
    fits = torch.stack([_ridge(standard[folds != fold], targets[folds != fold]) for fold in range(FOLDS)]) / scale
    weights = fits.mean(dim=0)
    return weights, ((rows - centre) * fits[folds]).sum(dim=1) + centre @ weights


def _ridge(rows: Tensor, targets: Tensor) -> Tensor:
    """Solved for the rows or for the columns, whichever are fewer."""
    wide = rows.shape[1] > len(rows)
    products = rows @ rows.T if wide else rows.T @ rows
    products.diagonal().add_(RIDGE * rows.shape[1])
    solved = torch.cholesky_solve((targets if wide else targets @ rows)[:, None], torch.linalg.cholesky(products))[:, 0]
    return solved @ rows if wide else solved
