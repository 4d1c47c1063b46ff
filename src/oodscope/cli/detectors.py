from oodscope.cli._listing import options_and_summary
from oodscope.cli.shared import show


def detectors() -> None:
    """List the detectors, with what each needs and its options."""
    from oodscope.detectors import REGISTRY
    from oodscope.report.tables import Table

    rows = [(name, str(kind.needs), *options_and_summary(kind)) for name, kind in sorted(REGISTRY.items())]
    note = "Every score is larger for inputs unlike the training data."
    show([Table("Detectors", ("Name", "Needs", "Options", "Score"), rows, note, text_columns=4)])
