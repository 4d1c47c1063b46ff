"""Detectors, one paper a file. Every module here is imported, which registers its detectors."""

import importlib
import pkgutil

from oodscope.detectors._rerunning import ModelDetector
from oodscope.detectors.base import REGISTRY, Detector, detector, fit_together
from oodscope.features import Needs

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["REGISTRY", "Detector", "ModelDetector", "Needs", "detector", "fit_together"]
