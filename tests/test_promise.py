"""The false-alarm rate and the confidence mean what they say."""

import numpy as np
import pytest
import torch
from synthetic import clusters

import oodscope
from oodscope import Features, OodscopeError
from oodscope.guard.conformal import Promise
from oodscope.models.networks import lenet5

RATES = (0.01, 0.05, 0.1)


def rates_over_splits(train, pool, holdout_rows, repeats):
    """The mean shares of fresh rows called novel and shifted, at each rate."""
    shares = []
    for _ in range(repeats):
        # `auto` picks its tuning rows by hash. Without new hashes the same rows would leave every split's holdout,
        # and their luck would not average out.
        pool = pool.map(lambda part: part * (1 + 1e-6) if part.is_floating_point() else part)
        order = torch.randperm(len(pool))
        guard = oodscope.fit(None, train, pool[order[:holdout_rows]])
        fresh = pool[order[holdout_rows:]]
        verdicts = [guard.recalibrate(false_alarm=rate).check(fresh).verdict for rate in RATES]
        shares.append([[np.mean(each == kind) for each in verdicts] for kind in ("novel", "shifted")])
    return np.mean(shares, axis=0)


def test_the_rate_holds_over_repeated_splits():
    novel, shifted = rates_over_splits(clusters(400), clusters(2249, seed=1), 1249, 80)
    np.testing.assert_allclose(novel, RATES, rtol=0.15)
    np.testing.assert_allclose(shifted, [rate * (1 - rate) for rate in RATES], rtol=0.15)


def test_the_rate_holds_on_mnist(shared_data):
    data = np.load(shared_data / "mnist-train.npz")
    images, labels = torch.tensor(data["images"][:14_000, None]) / 255, torch.tensor(data["labels"][:14_000])
    model = oodscope.train(lenet5((1, 28, 28)), (images[:8000], labels[:8000]), epochs=3)
    features = oodscope.extract(model, (images, labels))
    novel, shifted = rates_over_splits(features[:3000], features[8000:], 2499, 100)
    print(f"MNIST, called novel: {novel}; shifted: {shifted}")
    np.testing.assert_allclose(novel, RATES, rtol=0.12)
    assert (shifted < 1.12 * np.array(RATES)).all()


def by_max_logit(scores, classes=0):
    """Features whose `max-logit` score is `scores`, with the given predicted classes."""
    logits = np.full((len(scores), 2), -1e6)
    logits[np.arange(len(scores)), classes] = -np.asarray(scores)
    return Features(logits=logits)


def test_hand_worked_p_values():
    guard = oodscope.fit(None, by_max_logit([-5]), by_max_logit(np.arange(19)), "max-logit", 0.1)
    found = guard.check(by_max_logit([-1, 0, 17, 17.5, 18, 99]))
    assert found.p_value.tolist() == [1, 1, 3 / 20, 2 / 20, 2 / 20, 1 / 20]
    assert found.verdict.tolist() == ["known"] * 3 + ["novel"] * 3
    assert np.isnan(found.shift_p_value).all() and "no style signal" in str(guard)


def test_assurance_check_values():
    promise = Promise(0.05, assurance=0.95)
    assert (promise.rows_needed, promise.ranks_flagged(1000)) == (59, 39)


@pytest.mark.parametrize("assurance", [None, 0.95])
@pytest.mark.parametrize("rate", [0.001, 0.01, 0.03, 0.05, 0.1, 0.2, 1 / 3])
def test_rows_needed_is_the_least_that_can_flag(rate, assurance):
    promise = Promise(rate, assurance)
    assert (promise.ranks_flagged(promise.rows_needed - 1), promise.ranks_flagged(promise.rows_needed)) == (0, 1)


def test_an_assured_rate_is_rarely_exceeded():
    random = np.random.default_rng(0)
    guard = oodscope.fit(None, by_max_logit([-5]), by_max_logit(random.random(300)), "max-logit", assurance=0.95)
    grid = by_max_logit(np.linspace(0, 1, 2001))  # uniform scores, so the share flagged is the true rate
    rates = [
        np.mean(guard.recalibrate(by_max_logit(random.random(300))).check(grid).verdict == "novel") for _ in range(300)
    ]
    assert 0.005 < np.mean(np.array(rates) > 0.05) < 0.07


def test_thresholds_per_class_spare_a_rare_class():
    def draw(rows):
        rare = (np.arange(rows) % 25 == 0).astype(int)
        return by_max_logit(np.random.default_rng(rows).normal(size=rows) + 9 * rare, rare), rare == 1

    guard, (fresh, rare) = oodscope.fit(None, draw(50)[0], draw(10_000)[0], "max-logit"), draw(20_000)
    assert np.mean(guard.check(fresh).verdict[rare] == "novel") == 1
    flagged = guard.recalibrate(per_class=True).check(fresh).verdict == "novel"
    assert (flagged[rare].mean(), flagged[~rare].mean()) == pytest.approx((0.05, 0.05), abs=0.025)
    with pytest.raises(OodscopeError, match=r"at least 999 rows predicted as each class.* 1 \(400\)"):
        guard.recalibrate(false_alarm=0.001)
    assert guard.false_alarm == 0.05


def test_a_repeated_input_is_not_flagged_by_rounding():
    guard = oodscope.fit(None, by_max_logit([-5]), by_max_logit([*np.linspace(0, 1, 70), *[2] * 30]), "max-logit")
    assert guard.check(by_max_logit([2 + 1e-6, 2.1])).verdict.tolist() == ["known", "novel"]


@pytest.mark.parametrize(("sharpness", "noise"), [(5, 0), (0.2, 0), (1e3, 0), (1, 0.2)])
def test_confidence_is_calibrated(sharpness, noise):
    def draw(rows):
        logits = 3 * torch.randn(rows, 5)
        labels = torch.multinomial(logits.softmax(dim=1) * (1 - noise) + noise / 5, 1)[:, 0]
        return Features(logits=sharpness * logits, labels=labels)

    fresh = draw(20_000)
    found = oodscope.fit(None, draw(10), draw(4000), "msp").check(fresh)
    correct = found.prediction == fresh.labels.numpy()
    assert oodscope.evaluate_confidence(found.confidence, correct).ece < 0.04
    assert oodscope.evaluate_confidence(found.softmax, correct).ece > 0.1


def test_a_holdout_without_errors_does_not_give_certainty():
    def draw(rows):
        logits = torch.randn(rows, 3)
        return Features(logits=logits, labels=logits.argmax(dim=1))

    found = oodscope.fit(None, draw(10), draw(30), "msp").check(Features(logits=[[0.01, 0, -1]]))
    assert found.confidence[0] < 0.9
