"""The option `--import`, which defines the user's own layers and networks in this process."""

import sys
from importlib import import_module
from pathlib import Path

from keras_sed.errors import InputError, explain_missing_extra
from keras_sed.onednn import import_tensorflow


def import_user_module(name_or_path: str) -> None:
    """Import a `.py` file, or a module by name, which may be in the working directory."""
    path = Path(name_or_path).absolute()
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise InputError(f"--import {name_or_path}: no such file")
    with explain_missing_extra():
        import_tensorflow()  # Before the module imports Keras.
    sys.path.append(str(path.parent if is_file else Path.cwd()))
    try:
        module = import_module(path.stem if is_file else name_or_path)
    except Exception as error:  # The user's code can raise any type.
        raise InputError(f"--import {name_or_path}: {type(error).__name__}: {error}") from error
    if is_file and Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
        raise InputError(
            f"--import {name_or_path}: another module is named {path.stem}. Rename the file"
        )
