"""Export for the Coral Edge TPU: an int8 export whose whole encoder runs on the accelerator."""

import logging
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from keras_sed.errors import InputError, format_list
from keras_sed.export.tflite import MAX_LOSS, Export, convert_and_compare
from keras_sed.inference import saving
from keras_sed.inference.backends.tflite import (
    COMPILER,
    ENCODER_FILE,
    check_compiler_log,
    get_compiler_command,
)
from keras_sed.inference.detector import Detector
from keras_sed.inference.loading import read_trained_model
from keras_sed.inference.saving import COMPILED_ENCODER_FILE, COMPILER_LOG_FILE, ModelFiles
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)


def to_coral(
    model: Detector | PathLike,
    out: PathLike,
    *,
    max_loss: float = MAX_LOSS,
    overwrite: bool = False,
) -> Export:
    """Export a detector to int8 TFLite, and compile its encoder for a Coral Edge TPU.

    Without `edgetpu_compiler`, it writes the uncompiled model and logs the command to compile it.

    Args:
        model: A trained detector, or the directory that `train` wrote.
        out: The output directory.
        max_loss: The largest acceptable loss, in percentage points, as in `to_tflite`.
        overwrite: Replace an earlier export in `out`.

    Returns:
        An `Export` with the file sizes and the comparison with the Keras model.

    Raises:
        InputError: If the export loses more than `max_loss`, or part of the encoder cannot run on
            an Edge TPU. Nothing is written.

    Example:
        ```python
        print(keras_sed.export.to_coral("model", "coral"))
        ```
    """
    config, trained_files = read_trained_model(model)
    config = replace(config, short_window_frames=0)  # An Edge TPU takes one fixed shape.
    output_directory = Path(out)
    saving.check_destination(output_directory, overwrite=overwrite, runtime="coral")
    export_config, files, result = convert_and_compare(
        config, trained_files, int8=True, max_loss=max_loss
    )
    # Imported here because it needs ai_edge_litert, which a 32-bit Pi does not have.
    from keras_sed.export.coral_rules import find_rule_violations

    if violations := find_rule_violations(files[ENCODER_FILE]):
        raise InputError(f"a Coral cannot run this network's encoder:{format_list(violations)}")
    compiled_files = (
        _compile_encoder(files[ENCODER_FILE]) if shutil.which(COMPILER) else ModelFiles()
    )
    files |= compiled_files
    coral_config = replace(export_config, runtime="coral")
    saving.write_model(output_directory, coral_config, files, overwrite=overwrite)
    if COMPILED_ENCODER_FILE not in files:
        logger.warning(
            "The encoder is compatible, but %s is not installed. To compile it, run:\n  %s",
            COMPILER,
            shlex.join(get_compiler_command(output_directory)),
        )
    compiled_sizes = {name: len(content) for name, content in compiled_files.items()}
    return replace(result, sizes=result.sizes | compiled_sizes)


def _compile_encoder(encoder: bytes) -> ModelFiles:
    """Run `edgetpu_compiler`, and return the compiled encoder and the compiler's log."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / ENCODER_FILE).write_bytes(encoder)
        process = subprocess.run(
            get_compiler_command(directory), capture_output=True, text=True, errors="replace"
        )
        output_paths = [directory / COMPILED_ENCODER_FILE, directory / COMPILER_LOG_FILE]
        if process.returncode or not all(path.is_file() for path in output_paths):
            last_lines = (process.stdout + process.stderr).strip().splitlines()[-10:]
            raise InputError(f"{COMPILER} failed, so nothing was written:{format_list(last_lines)}")
        files = ModelFiles({path.name: path.read_bytes() for path in output_paths})
    check_compiler_log(files)
    return files
