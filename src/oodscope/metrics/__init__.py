"""Ranking, calibration and risk metrics, with intervals."""
