"""A few numbers that a recipe learned beside the network, for its detector.

They ride on the module and in the model's file, but stay out of the `state_dict`, which must still fit the user's code.
"""

from torch import nn

ATTRIBUTE = "oodscope_learned"


def learned_with(model: nn.Module) -> dict[str, list[float]]:
    """By the name of the recipe."""
    return dict(vars(model).get(ATTRIBUTE, {}))


def set_learned(model: nn.Module, learned: dict[str, list[float]]) -> None:
    vars(model).pop(ATTRIBUTE, None)
    if learned:
        vars(model)[ATTRIBUTE] = learned
