"""The reproductions. Each module whose name has no leading underscore is a study, with `run(lab) -> Report`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from oodscope import options

if TYPE_CHECKING:
    from oodscope.studies.lab import Lab
    from oodscope.studies.report import Report

STUDIES = {each.name.replace("_", "-"): each.name for each in pkgutil.iter_modules(__path__) if each.name[0] != "_"}


def reproduce(study: str, lab: "Lab") -> "Report":
    report: Report = importlib.import_module(f"{__name__}.{options.named(STUDIES, study, 'study')}").run(lab)
    report.settings |= lab.record()
    return report
