"""Training methods, one a file. Every module here is imported, which registers its recipes."""

import importlib
import pkgutil

from oodscope.recipes.base import RECIPES, Recipe, recipe

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["RECIPES", "Recipe", "recipe"]
