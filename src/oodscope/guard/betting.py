"""A test martingale that bets on the tails of conformal p-values, from every possible time of change on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from oodscope.arrays import Array

LEVELS = np.array([0.001, 0.01, 0.05, 0.25])
"""A tail is the p-values up to one of these."""
SHARES = np.array([0.02, 0.1, 0.3, 0.8])
"""Each bet is that about such a share of the inputs has moved into its tail."""
TYPICAL_WAIT = 1000  # rows; the prior is nearly flat over so many, and then falls as slowly as can still add up to 1


@dataclass(frozen=True)
class Bets:
    """One for each signal, tail and share. An input multiplies a bet's wealth by 1 − share, plus share / rate if it
    is in the tail, which cannot gain on average while the tail is no likelier than `rate`."""

    limits: Array
    """The largest p-value of each tail."""
    rates: Array

    @classmethod
    def on(cls, rows: int, signals: int, risk: float) -> Self:
        """For a holdout of so many rows. With a chance of `risk`, it is so unusual that one of the rates is too low.

        All p-values share the holdout's error, which a product would compound. The true rate of the tail up to
        rank j has the law Beta(j, n + 1 − j), or with ties less; so bet against its upper quantile."""
        from scipy.special import betaincinv  # slow to import

        ranks = np.maximum(1, np.floor(LEVELS * (rows + 1)))
        return cls(ranks / (rows + 1), betaincinv(ranks, rows + 1 - ranks, 1 - risk / (signals * len(LEVELS))))

    def log_gains(self, p_values: Array) -> Array:
        """From rows × signals to rows × signals × tails × shares."""
        hit = (p_values[..., None] <= self.limits)[..., None]
        gains: Array = np.where(hit, np.log(1 - SHARES + SHARES / self.rates[:, None]), np.log(1 - SHARES))
        return gains


def log_wealths(log_wealth: Array, log_gains: Array, rows_before: int) -> Array:
    """Each bet's wealth after each row. Before row t, it is given the prior chance that the change comes at t.

    These chances add up to 1, so the mean over the bets stays below a martingale that starts at 1, and reaches 1/α
    with a chance of at most α (Ville). Unlike a single product, it has something left to stake on a late change."""
    before = rows_before + np.arange(len(log_gains))
    age = 1 + np.log1p(before / TYPICAL_WAIT)  # the chance of no change so far is 1 / age
    step = np.log1p(1 / (TYPICAL_WAIT + before))
    stakes = np.log(step / (age * (age + step))).reshape(-1, *[1] * log_wealth.ndim)
    totals = log_gains.cumsum(axis=0)
    wealths: Array = totals + np.logaddexp(log_wealth, np.logaddexp.accumulate(stakes - totals + log_gains, axis=0))
    return wealths
