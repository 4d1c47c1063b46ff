"""Writes docs/api.md from the docstrings: `python docs/build_api.py`."""

import ast
import enum
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Container, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import oodscope

PAGE = Path(__file__).with_name("api.md")
RETURNED = [
    "evaluation.evaluate:Evaluation",
    "evaluation.adversarial:AttackEvaluation",
    "evaluation.review:Review",
    "metrics.ranking:Ranking",
    "models.saved:TrainedModel",
]
INTERNAL = re.compile(
    r"_.*|.*\._.*|Guard\.(all_classes|attachment|columns|additions|judge|view)|Cut\.choose|Findings\.with_invalid|Ranking\.tally|Review\.add"
    r"|Features\.(map|matrices|main|only|matching|parts|unit_embedding)|Detector\.(learn|needs_of|also_holds|reruns_model)"
    r"|RobustClassifier\.(names|attachment)|(TrainedModel|Ensemble)\.adapter"
)
SELF_EVIDENT = ("save", "load", "write_json", "to_dict", "tables")
HEAD = """# API reference

Built from the docstrings by `python docs/build_api.py`. For the command line, see `oodscope COMMAND --help`.
"""


def page() -> str:
    things = {f"oodscope.{name}": getattr(oodscope, name) for name in sorted(oodscope.__all__)}
    groups = {
        "Functions": {name: thing for name, thing in things.items() if not inspect.isclass(thing)},
        "Classes": {name: thing for name, thing in things.items() if inspect.isclass(thing)},
        "Other results": {name.partition(":")[2]: pkgutil.resolve_name(f"oodscope.{name}") for name in RETURNED},
    }
    parts = [HEAD]
    for title, group in groups.items():
        links = (f"[`{name.removeprefix('oodscope.')}`](#{_anchor(name, things)})" for name in group)
        parts.append(textwrap.fill(f"**{title}:** {', '.join(links)}", 120, break_on_hyphens=False) + "\n")
    for title, group in groups.items():
        parts += [f"## {title}\n", *(part for name, thing in group.items() for part in _entry(name, thing))]
    return "\n".join(parts)


def _anchor(name: str, names: Container[str]) -> str:
    """A class comes after the function of the same name."""
    return name.replace(".", "").lower() + ("-1" if name != name.lower() and name.lower() in names else "")


def _entry(name: str, thing: Any) -> Iterator[str]:
    node = _parsed(thing)
    yield f"### {name}\n"
    is_callable = inspect.isfunction(thing) or inspect.isfunction(thing.__init__)
    if isinstance(thing, enum.EnumType):
        yield ", ".join(f"`{member}`" for member in thing.__members__) + "\n"
    elif is_callable and name.startswith("oodscope.") and "Made by" not in thing.__doc__:
        yield f"`{node.name}{_arguments(thing)}`\n"
    yield _markdown(ast.get_docstring(node) or "")
    kinds = [kind for kind in getattr(thing, "__mro__", ()) if kind.__module__.startswith("oodscope")]
    members = {own: text for kind in reversed(kinds) for own, text in _members(kind)}
    if shown := [text for own, text in members.items() if not INTERNAL.fullmatch(f"{node.name}.{own}")]:
        yield "".join(shown)


def _members(kind: type) -> Iterator[tuple[str, str]]:
    """Those with a docstring, which for an attribute is the string below it."""
    for node, following in pairwise([*_parsed(kind).body, None]):
        if isinstance(node, ast.FunctionDef):
            name, member = node.name, getattr(kind, node.name)
            call, text = _arguments(member) if callable(member) else "", ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
            name, call, text = ast.unparse(node.target), "", inspect.cleandoc(ast.literal_eval(following.value))
        else:
            continue
        if name in SELF_EVIDENT and not text:
            yield name, f"- `{name}{call}`\n"
        elif text:
            yield name, f"- `{name}{call}`: {textwrap.indent(_markdown(text), '  ').lstrip()}"


def _parsed(thing: object) -> ast.stmt:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _arguments(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    shown = [each.replace(annotation=each.empty) for each in parameters if each.name != "self" and each.name[0] != "_"]
    return str(inspect.Signature(shown)).replace("=Ellipsis", "=...")


def _markdown(docstring: str) -> str:
    """A section of arguments or attributes becomes a list."""
    text = re.sub(r"^(Args|Attributes):\n", "", docstring, flags=re.MULTILINE)
    text = re.sub(r"^ {4}([\w, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
