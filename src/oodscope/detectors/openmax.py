import torch
from torch import Tensor

from oodscope.detectors._shared import LARGE_SAMPLE, lengths, positive_mean, true_outputs, warn_of_empty_classes
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.summary import Request, Summary

SHIFT = 10_000  # where the least distance of each tail is moved to, as the authors' libMR does


class OpenMax(Detector, name="openmax", needs=Needs.LOGITS):
    """Log-odds of an unknown class that takes from unusual top logits (Bendale & Boult 2016, arXiv:1511.06233)."""

    tail: int = 20
    """How many of each class's largest distances from its mean logits a Weibull distribution is fitted to."""
    top: int = 3
    """How many of the top classes are revised."""

    means: Tensor = fitted()
    weibulls: Tensor = fitted()
    """For each class: its tail's least distance, the shape k, and k · log(scale / SHIFT)."""

    def _check_options(self) -> None:
        self._require_number("tail", 2, 10_000, whole=True)
        self._require_number("top", 1, whole=True)

    def requests(self, available: Needs) -> list[Request]:
        return [LARGE_SAMPLE]

    def _fit(self, summary: Summary) -> None:
        sample = summary.samples[LARGE_SAMPLE]
        assert sample.logits is not None
        top_logits, predictions = sample.logits.max(dim=1)
        positive_mean(self.name, "top logit", top_logits)
        correct, width = predictions == true_outputs(sample), sample.logits.shape[1]
        logits, classes = sample.logits[correct], predictions[correct]
        counts = classes.bincount(minlength=width)
        warn_of_empty_classes(self.name, counts)
        self.means = logits.new_zeros(width, width).index_add_(0, classes, logits) / counts.clamp_min(1)[:, None]
        distances = lengths(logits.sub_(self.means[classes])).double()
        self.weibulls = _fit_weibulls(_tails(distances, classes, counts, self.tail))
        self.weibulls[counts == 0] = self.weibulls.new_tensor([0, 0, -10])  # every distance is then unusual

    def _score(self, features: Supplied) -> Tensor:
        logits, revised = features.logits, min(self.top, features.logits.shape[1])
        top, classes = logits.topk(revised, dim=1)
        distances = torch.stack([lengths(self.means[each] - logits) for each in classes.unbind(dim=1)], dim=1)
        least, shape, offset = self.weibulls[classes].double().unbind(dim=2)
        exponent = shape * ((distances - least) / SHIFT).clamp_min(-0.99).log1p() - offset
        unusual = 1 - (-exponent.clamp_max(10).exp()).exp()
        taken = (top * unusual * torch.arange(revised, 0, -1, device=top.device) / revised).to(top.dtype)
        return taken.sum(dim=1) - logits.scatter(1, classes, top - taken).logsumexp(dim=1)


def _tails(distances: Tensor, classes: Tensor, counts: Tensor, size: int) -> Tensor:
    """Classes × `size`: the largest distances of each class, padded with NaN."""
    order = distances.argsort(descending=True)
    order = order[classes[order].argsort(stable=True)]
    ranks = torch.arange(size, device=counts.device)
    places = (counts.cumsum(dim=0) - counts)[:, None] + ranks
    return distances[order][places.clamp_max(len(order) - 1)].where(ranks < counts[:, None], torch.nan)


def _fit_weibulls(tails: Tensor) -> Tensor:
    """Maximum likelihood for each row, by bisection on the log of the shape."""
    least = tails.nan_to_num(torch.inf).amin(dim=1, keepdim=True)
    logs, present = ((tails - least) / SHIFT).log1p().nan_to_num(0), ~tails.isnan()
    count, absent = present.sum(dim=1, keepdim=True), present.double().log()
    log_shape, step = torch.zeros_like(least), 16.0
    for _ in range(30):
        shape = log_shape.exp()
        gains = ((shape * logs + absent).softmax(dim=1) - present.double() / count) * logs
        log_shape += step * (1 / shape - gains.sum(dim=1, keepdim=True)).sign()
        step /= 2
    shape = log_shape.exp()
    return torch.cat([least, shape, (shape * logs + absent).logsumexp(dim=1, keepdim=True) - count.log()], dim=1)
