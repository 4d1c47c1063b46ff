from oodscope.cli.shared import show


def recipes() -> None:
    """List the training recipes, with what each takes and its options."""
    from oodscope.recipes import RECIPES
    from oodscope.report.tables import Table

    rows = [
        (
            name,
            ", ".join(kind.takes),
            " ".join(f"{option}={'auto' if value is None else value}" for option, value in kind().options.items()),
            (kind.__doc__ or "").partition("\n")[0],
        )
        for name, kind in sorted(RECIPES.items())
    ]
    note = "Recipes given together add up their losses."
    show([Table("Recipes", ("Name", "Takes", "Options", "Loss"), rows, note, text_columns=4)])
