from oodscope.cli.shared import show


def detectors() -> None:
    """List the detectors, with what each needs and its options."""
    from oodscope.detectors import REGISTRY
    from oodscope.report.tables import Table

    rows = [
        (
            name,
            str(kind.needs),
            " ".join(f"{option}={_shown(value)}" for option, value in kind().options.items()),
            (kind.__doc__ or "").partition("\n")[0],
        )
        for name, kind in sorted(REGISTRY.items())
    ]
    note = "Every score is larger for inputs unlike the training data."
    show([Table("Detectors", ("Name", "Needs", "Options", "Score"), rows, note, text_columns=4)])


def _shown(value: object) -> str:
    """As `--detector` reads it."""
    return "auto" if value is None else f"{value:g}" if isinstance(value, float) else str(value).lower()
