from oodscope.cli._listing import options_and_summary
from oodscope.cli.shared import show


def recipes() -> None:
    """List the training recipes, with what each takes and its options."""
    from oodscope.recipes import RECIPES
    from oodscope.report.tables import Table

    rows = [
        (name, ", ".join([*kind.takes, *(f"{each} (optional)" for each in kind.may_take)]), *options_and_summary(kind))
        for name, kind in sorted(RECIPES.items())
    ]
    note = "Recipes given together add up their losses."
    show([Table("Recipes", ("Name", "Takes", "Options", "Loss"), rows, note, text_columns=4)])
