"""The recipe contract and the registry."""

import dataclasses
from typing import Any, ClassVar, cast, dataclass_transform

from oodscope import options
from oodscope.errors import OodscopeError
from oodscope.training.objective import Objective

RECIPES: dict[str, type["Recipe"]] = {}


@dataclass_transform(kw_only_default=True, eq_default=False)
class Recipe(Objective):
    """An objective with a name. A subclass gives the name as a class argument and its options as fields, which
    it checks in `__post_init__`. `train` works on a copy, so `begin` may keep what it likes on `self`."""

    name: ClassVar[str]
    takes: ClassVar[tuple[str, ...]] = ()
    """Which of `train`'s `outliers` and `teacher` it needs. One that no recipe takes is refused."""
    may_take: ClassVar[tuple[str, ...]] = ()
    """Which of them it uses if they are given."""
    fine_tunes: ClassVar[bool] = False
    """Whether it is meant for a trained model. A benchmark then starts it from the plain one."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        dataclasses.dataclass(cls, kw_only=True, eq=False)
        if name is not None:
            if RECIPES.get(name, cls).__module__ != cls.__module__:
                raise OodscopeError(f"A recipe is already named `{name}`. Choose another name.")
            cls.name = name
            RECIPES[name] = cls

    @property
    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(cast(Any, self))}


class Plain(Recipe, name="plain"):
    """The cross-entropy of the labels alone."""


def recipe(name: str, **settings: Any) -> Recipe:
    """The recipe of that name, with options. `oodscope recipes` lists them."""
    kind = options.named(RECIPES, name, "recipe")
    options.require_options(kind, settings, f"`{kind.name}` recipe")
    return kind(**settings)


def recipes_from(given: Any) -> list[Recipe]:
    """From a recipe, a name with any options (`label-smoothing,alpha=0.2`), or a list of these."""
    if isinstance(given, list | tuple):
        return [each for part in given for each in recipes_from(part)]
    if isinstance(given, Recipe):
        return [type(given)(**given.options)]
    name, settings = options.parse(str(given))
    return [recipe(name, **settings)]
