"""Write commands.md and api.md from the help texts and docstrings. `make docs` runs it."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import typer

import keras_sed
from keras_sed.cli.commands import app

_NOTE = "<!-- `make docs` writes this page. -->"
_WITH_MEMBERS = ("Detector", "EventTable")


def commands() -> Iterator[str]:
    yield f"# Commands\n\n{_NOTE}"
    yield (
        "Results go to standard output, and all else to standard error. The status is 0 on "
        "success,\n1 on a failure or when some files failed, and 2 on wrong usage. "
        "`KERAS_SED_DEBUG=1` lets the\nmessages of TensorFlow and LiteRT through."
    )
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command)
        usage = " ".join(["keras-sed", name, *command.collect_usage_pieces(context)])
        yield f"## {name}\n\n`{usage}`\n\n{command.help}"
        rows = (_row(*each.get_help_record(context)) for each in command.params)
        yield "\n".join(["| Takes | Meaning |", "|---|---|", *rows])


def _row(spelling: str, meaning: str) -> str:
    cells = f"`{spelling}`", " ".join(meaning.split()).replace("<", "&lt;")
    return "| {} | {} |".format(*(cell.replace("|", "\\|") for cell in cells))


def api() -> Iterator[str]:
    yield f"# Python reference\n\n{_NOTE}\n\n[Python](python.md) shows these in use."
    named = {name: getattr(keras_sed, name) for name in dir(keras_sed)}
    packages = [own for own in named.values() if isinstance(own, ModuleType)]
    yield "## keras_sed"
    for name, own in named.items():
        yield from _entry(name, own)
    for package in packages:
        yield f"## {package.__name__}"
        for name in package.__all__:
            yield from _entry(name, getattr(package, name))


def _entry(name: str, own: Any) -> Iterator[str]:
    is_setting = hasattr(own, "__pydantic_fields__")  # Those have their tables in training.md.
    if is_setting or not (inspect.isclass(own) or inspect.isfunction(own)):
        return
    yield f"### {name}\n\n{_described(name, own)}"
    for key, member in vars(own).items() if name in _WITH_MEMBERS else ():
        if member.__doc__ and isinstance(member, property):
            yield f"`{name}.{key}`\n\n{inspect.getdoc(member)}"
        elif member.__doc__ and inspect.isfunction(member) and not key.startswith("_"):
            yield _described(f"{name}.{key}", member)


def _described(name: str, own: Any) -> str:
    """Its signature without the types, and its docstring with the arguments as a list."""
    function = own.__init__ if inspect.isclass(own) else own
    given = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    plain = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    text = inspect.cleandoc(own.__doc__).partition("\n\n>>>")[0]
    text = re.sub(r"(?m)^    ([\w, ]+):", r"- `\1`:", re.sub(r"(Args|Attributes):\n", "", text))
    return f"`{name}{inspect.Signature(plain)}`\n\n" + text.replace("\n        ", "\n  ")


def pages() -> dict[Path, str]:
    folder = Path(__file__).parent
    return {folder / f"{page.__name__}.md": "\n\n".join(page()) + "\n" for page in (commands, api)}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
