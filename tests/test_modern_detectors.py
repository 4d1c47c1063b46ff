"""The detectors on logits, embedding and head, against plain float64 formulas and pytorch-ood."""

import numpy as np
import pytest
import torch
from pytorch_ood import detector as peer
from scipy.optimize import brentq, minimize_scalar
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import entropy, multivariate_normal, spearmanr
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler
from synthetic import clusters

import oodscope
from oodscope import Features, OodscopeError
from oodscope.stats.means import Means, MeansOf
from oodscope.stats.products import Whitener


def world(rows, seed):
    """Non-negative, without ties among the larger entries, and with a fifth of the rows misclassified."""
    fixed, random = np.random.default_rng(5), np.random.default_rng(seed)
    means, labels = fixed.normal(size=(6, 40)) / 3, np.arange(rows) % 6
    embedding = np.maximum(0.7 + means[labels] + random.normal(size=(rows, 40)), 0).astype(np.float32)
    head = torch.tensor(means).float(), torch.tensor(3 - means @ np.ones(40)).float()
    return Features(embedding, labels=labels, head=head)


TRAIN, TEST = world(1500, 0), world(150, 1)
W, B, F, Z, f, z = (
    part.double().numpy() for part in (*TRAIN.head, TRAIN.embedding, TRAIN.logits, TEST.embedding, TEST.logits)
)
Y, p, predicted = TRAIN.labels.numpy(), softmax(z, axis=1), z.argmax(axis=1)
CORRECT = [(c == Y) & (Z.argmax(axis=1) == c) for c in range(6)]
HEAD = torch.nn.Linear(40, 6).requires_grad_(False)
HEAD.load_state_dict(TRAIN.head._asdict())


def score(name, train=TRAIN, test=TEST, **options):
    return oodscope.detector(name, **options).fit(train).score(test).numpy()


def energy(embedding, weight=W):
    return -logsumexp(embedding @ weight.T + B, axis=1)


def norm(rows, order=2):
    return np.linalg.norm(rows, order, axis=-1)


def unit(rows):
    return rows / norm(rows)[..., None]


def gen(gamma=0.1, top=100):
    largest = np.sort(p, axis=1)[:, -top:]
    return ((largest * (1 - largest)) ** gamma).sum(axis=1)


def kl_matching():
    templates = [softmax(Z[Z.argmax(axis=1) == c], axis=1).mean(axis=0) for c in range(6)]
    return np.min([entropy(p, template, axis=1) for template in templates], axis=0)


def openmax(tail=20, top=3):
    revision, ranks = np.zeros_like(z), (-z).argsort(axis=1).argsort(axis=1)
    for c, rows in enumerate(CORRECT):
        distances = np.sort(norm(Z[rows] - Z[rows].mean(axis=0)))[-tail:]
        x, query = ((d - distances[0]) / 10_000 + 1 for d in (distances, norm(z - Z[rows].mean(axis=0))))
        k = brentq(lambda k, x=x: np.average(np.log(x), weights=x**k) - 1 / k - np.log(x).mean(), 1, 5e5)
        revision[:, c] = (1 - np.exp(-(query**k) / (x**k).mean())) * np.maximum(top - ranks[:, c], 0) / top
    return (revision * z).sum(axis=1) - logsumexp((1 - revision) * z, axis=1)


def nnguide(k=10):
    products = unit(f) @ (unit(F) * logsumexp(Z, axis=1, keepdims=True)).T
    return -logsumexp(z, axis=1) * np.sort(products, axis=1)[:, -k:].mean(axis=1)


def residual(dimensions=20):
    origin = -np.linalg.pinv(W) @ B
    return norm((f - origin) @ np.linalg.svd(F - origin, full_matrices=False)[2][dimensions:].T)


def neco(dimensions=20, standardise=True, by_logit=False):
    scaler = StandardScaler(with_std=standardise).fit(F)
    points = scaler.transform(f)
    share = norm(PCA(dimensions, svd_solver="full").fit(scaler.transform(F)).transform(points)) / norm(points)
    return -share * (z.max(axis=1) if by_logit else 1)


def fdbd():
    rows = zip(z, predicted, strict=True)
    distances = [np.mean([(row[y] - row[c]) / norm(W[y] - W[c]) for c in range(6) if c != y]) for row, y in rows]
    return -np.array(distances) / norm(f - F.mean(axis=0))


def nci(alpha=1e-4):
    return -(W[predicted] * unit(f - F.mean(axis=0))).sum(axis=1) - alpha * norm(f, 1)


def she():
    return -(f * np.stack([F[rows].mean(axis=0) for rows in CORRECT])[predicted]).sum(axis=1)


def gradnorm():
    """By a real backward pass."""

    def gradient(row):
        return torch.func.grad(lambda w: -(w @ row + torch.tensor(B)).log_softmax(0).mean())(torch.tensor(W))

    return -torch.func.vmap(gradient)(torch.tensor(f)).abs().sum(dim=(1, 2)).numpy()


def react(quantile=0.9):
    return energy(np.minimum(f, np.quantile(F, quantile)))


def vra(low=0.01, high=0.99):
    return energy(np.clip(f, *np.quantile(F, [low, high], axis=0)))


def shaping(quantile):
    kept = (-f).argsort(axis=1).argsort(axis=1) < 40 - round(40 * quantile)
    return kept, np.exp(f.sum(axis=1) / (f * kept).sum(axis=1))[:, None]


def ash(variant="s", quantile=0.9):
    kept, factor = shaping(quantile)
    return energy(kept * {"p": f, "b": (f.sum(axis=1) / kept.sum(axis=1))[:, None], "s": f * factor}[variant])


def scale(quantile=0.85):
    return energy(f * shaping(quantile)[1])


def dice(quantile=0.9):
    return energy(f, W * (W * F.mean(axis=0) > np.quantile(W * F.mean(axis=0), quantile)))


def gmm(shrinkage, dimensions=40):
    train, test = (PCA(dimensions).fit(F).transform(rows) for rows in (F, f))
    classes = [multivariate_normal(train[c == Y].mean(axis=0), np.cov(train[c == Y].T, bias=True)) for c in range(6)]
    return -logsumexp([each.logpdf(test) for each in classes], axis=0, b=1 / 6)


def pnml():
    leverage = np.einsum("ij,jk,ik->i", unit(f), np.linalg.pinv(unit(F).T @ unit(F)), unit(f))[:, None]
    q = softmax(unit(f) @ W.T + B, axis=1)
    return np.log((q / (q + (1 - q) * q ** (leverage / (1 + leverage)))).sum(axis=1)) / np.log(6)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        *((each, {}) for each in (gen, kl_matching, openmax, nnguide, residual, neco, fdbd, nci, she, gradnorm)),
        *((each, {}) for each in (react, vra, ash, scale, dice, pnml)),
        *((each, {"quantile": 0.65}) for each in (react, ash, scale, dice)),
        (gen, {"gamma": 0.5, "top": 3}),
        (openmax, {"tail": 400, "top": 6}),
        (nnguide, {"k": 100}),
        (residual, {"dimensions": 7}),
        (neco, {"dimensions": 5, "standardise": False, "by_logit": True}),
        (nci, {"alpha": 0.1}),
        (vra, {"low": 0.4, "high": 0.7}),
        (ash, {"variant": "p"}),
        (ash, {"variant": "b"}),
        (gmm, {"shrinkage": 0}),
        (gmm, {"shrinkage": 0, "dimensions": 9}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_formula(formula, options):
    np.testing.assert_allclose(score(formula.__name__, **options), formula(**options), rtol=2e-4, atol=1e-5)


def test_temperature_minimises_cross_entropy():
    best = minimize_scalar(lambda t: -log_softmax(Z / t, axis=1)[np.arange(len(Y)), Y].mean(), bounds=(0.1, 10)).x
    top = softmax(z / best, axis=1).max(axis=1)
    np.testing.assert_allclose(score("temperature"), np.log((1 - top) / top), rtol=0.01, atol=0.01)


def test_weiper():
    fitted = oodscope.detector("weiper", copies=200).fit(TRAIN[:200])
    copies = fitted.weights.double().numpy()
    np.testing.assert_allclose(norm(copies - W), np.tile(1.8 * norm(W), (200, 1)), rtol=1e-5)

    def divergence(train, test, width, floor):
        def shares(rows):
            counts = np.stack([np.histogram(row, 100, (train.min(), train.max()))[0] for row in rows])
            return counts / counts.sum(axis=1, keepdims=True)

        usual = shares(train).mean(axis=0) + floor
        own = np.stack([np.convolve(row[::-1], np.ones(width) / width, "same")[::-1] for row in shares(test)]) + floor
        return entropy(own, usual, axis=1) + entropy(usual, own, axis=1)

    train, test = (np.einsum("nd,ckd->nck", rows, copies, optimize=True) + B for rows in (F[:200], f))
    msp = softmax(test, axis=2).max(axis=2).mean(axis=1)
    expected = divergence(F[:200], f, 4, 0.01) + 2.5 * divergence(train, test, 15, 0.025) - 0.1 * msp
    np.testing.assert_allclose(fitted.score(TEST), expected, atol=2e-3)


def on_features(detector):
    return detector.fit_features(TRAIN.embedding, TRAIN.labels).predict_features(TEST.embedding)


def on_maps(kind, fits=True, **options):
    detector = kind(None, lambda maps: HEAD(maps.flatten(1)), **options)
    if fits:
        detector.fit_feature_maps(TRAIN.embedding[..., None, None], TRAIN.labels)
    return detector.predict_feature_maps(TEST.embedding[..., None, None])


def peers_openmax():
    """It fits on misclassified rows too, and has no Weibull distance for a class never predicted in the batch."""
    correct = torch.tensor(np.any(CORRECT, axis=0))
    detector = peer.OpenMax(None, tailsize=20, alpha=3).fit_logits(TRAIN.logits[correct], TRAIN.labels[correct])
    return detector.predict_logits(TEST.logits).logit()


@pytest.mark.parametrize(
    ("name", "options", "theirs"),
    [
        ("gen", {}, lambda: 6 * peer.GEN(None).predict_logits(TEST.logits)),  # a mean, where the paper sums
        ("kl-matching", {}, lambda: peer.KLMatching(None).fit_logits(TRAIN.logits).predict_logits(TEST.logits)),
        ("nnguide", {}, lambda: on_features(peer.NNGuide(None, HEAD))),
        ("fdbd", {}, lambda: on_features(peer.fDBD(None, HEAD))),
        ("nci", {"alpha": 0}, lambda: on_features(peer.NCI(None, HEAD))),
        ("she", {}, lambda: on_features(peer.SHE(None, HEAD))),
        ("gradnorm", {}, lambda: peer.GradNorm(HEAD, lambda name: name == "weight").predict(TEST.embedding)),
        ("dice", {}, lambda: on_features(peer.DICE(None, *TRAIN.head, 0.9))),
        ("gmm", {"shrinkage": 0}, lambda: on_features(peer.GMM(None))),
        ("pnml", {}, lambda: on_features(peer.PNML(None, HEAD))),
        ("react", {}, lambda: on_maps(peer.ReAct)),
        ("vra", {}, lambda: on_maps(peer.VRA)),
        ("scale", {"quantile": 0.65}, lambda: on_maps(peer.SCALE, False)),
        *(
            ("ash", {"variant": v, "quantile": 0.65}, lambda v=v: on_maps(peer.ASH, False, variant=f"ash-{v}"))
            for v in "pbs"
        ),
    ],
)
def test_scores_are_pytorch_oods(name, options, theirs):
    np.testing.assert_allclose(score(name, **options), theirs(), rtol=2e-3, atol=2e-6)


def test_openmax_and_temperature_rank_as_pytorch_oods():
    assert spearmanr(score("openmax"), peers_openmax()).statistic > 0.999
    theirs = peer.TemperatureScaling(None).fit_logits(TRAIN.logits, TRAIN.labels).predict_logits(TEST.logits)
    assert spearmanr(score("temperature"), theirs.detach()).statistic > 0.99  # its few small steps stop short


def test_gen_keeps_the_top_term_of_a_saturated_softmax():
    margins = np.array([20, 40, 300], dtype=np.float32)
    found = oodscope.detector("gen").score(Features(logits=np.stack([margins, 0 * margins], axis=1)))
    np.testing.assert_allclose(found, 2 * np.exp(-0.1 * margins), rtol=1e-4)


@pytest.mark.parametrize("name", ["ash", "scale"])
def test_shaping_survives_flat_and_empty_rows_and_warns_of_signed_ones(name):
    head = torch.eye(2, 400), None
    rows = Features(torch.stack([torch.ones(400), torch.zeros(400)]), head=head)
    assert np.isfinite(score(name, rows, rows, quantile=1)).all()  # exp(400) overflows float32
    with pytest.warns(UserWarning, match="negative numbers"):
        score(name, clusters(20), clusters(20))


def test_ash_shares_a_place_among_tied_entries():
    rows = Features(torch.tensor([[6.0, 0, 0, 0]]), head=(torch.eye(4), None))
    np.testing.assert_allclose(score("ash", rows, rows, variant="b", quantile=0.5), -logsumexp([3, 1, 1, 1]))


def test_fdbd_skips_a_class_with_the_same_weights():
    head = torch.tensor([[1.0, 0], [1, 0], [-1, 0]]), torch.tensor([0.0, -1, 0])
    train, test = (Features(torch.tensor([row]), head=head) for row in ([0.0, 0], [3.0, 4]))
    np.testing.assert_allclose(score("fdbd", train, test), -3 / 5)


@pytest.mark.parametrize("name", ["she", "openmax"])
def test_a_class_without_rows_is_named_and_scores_high(name):
    train = TRAIN[(TRAIN.logits.argmax(dim=1) != 2)]
    with pytest.warns(UserWarning, match="outputs 2,"):
        scores = score(name, train)
    assert oodscope.evaluate_scores(scores[predicted != 2], scores[predicted == 2]).auroc > 0.9


@pytest.mark.parametrize("name", ["nnguide", "openmax", "vim"])
def test_negative_logits_are_refused_where_they_reverse_the_score(name):
    with pytest.raises(OodscopeError, match="must be positive"):
        score(name, Features(TRAIN.embedding, TRAIN.logits - 100, head=TRAIN.head))


@pytest.mark.parametrize("what", ["embedding", "softmax", "correct"])
def test_means_of_shards_merge(what):
    request = MeansOf(what)
    merged = Means(request)
    for shard in (request.of(TRAIN[:3]), Means(request), request.of(TRAIN[3:])):
        merged.merge(shard)
    torch.testing.assert_close(merged.finish(), request.of(TRAIN).finish(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(300, 300), (300, 130), (3, 200, 200)])
@pytest.mark.parametrize("triangular", [True, False])
def test_skipping_zeros_gives_the_plain_product(shape, triangular):
    matrix, rows = torch.randn(shape).double(), torch.randn(70, shape[-2]).double()
    matrix = matrix.triu() if triangular else matrix
    torch.testing.assert_close(Whitener(matrix)(rows), rows @ matrix)


@pytest.mark.parametrize("name", ["msp", "entropy", "gen", "kl-matching", "ash", "scale", "fdbd", "mahalanobis"])
def test_large_batches_take_faster_ways_to_the_same_scores(name):
    fitted = oodscope.detector(name).fit(TRAIN)
    small = torch.cat([fitted.score(rows) for rows in TRAIN.split(50)])
    torch.testing.assert_close(fitted.score(TRAIN), small, rtol=1e-4, atol=1e-5)
