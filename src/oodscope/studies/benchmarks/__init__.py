"""Comparing detectors and recipes on a benchmark: a built-in one, or one from a file."""
