"""Fitting, calibrating, saving and running a guard."""
