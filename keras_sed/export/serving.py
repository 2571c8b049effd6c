"""Export for TF Serving: adds the next version to a directory that a server may be watching."""

import logging
from pathlib import Path

from keras_sed.errors import InputError, explain_missing_extra, format_list
from keras_sed.file_utils import check_output_path, write_atomically
from keras_sed.inference import saving
from keras_sed.inference.detector import Detector
from keras_sed.inference.loading import read_trained_model
from keras_sed.inference.saving import (
    EXTRA_DIRECTORY,
    GRAPH_FILE,
    DetectorConfig,
    list_saved_models,
)
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)


def to_serving(model: Detector | PathLike, out: PathLike, *, incompatible: bool = False) -> Path:
    """Export a detector as a float32 SavedModel, in the next version directory for TF Serving.

    The version appears atomically, so a running server never loads a partial one.

    Args:
        model: A trained detector, or the directory that `train` wrote.
        out: The directory of the model's versions, which are `out/1`, `out/2` and so on.
        incompatible: Allow other classes, sample rate, hop or window than the latest version's.

    Returns:
        The directory of the new version.

    Raises:
        InputError: If `out` is itself a model, or its latest version is incompatible.

    Example:
        ```python
        keras_sed.export.to_serving("model", "served/sounds")  # served/sounds/1
        ```
    """
    config, trained_files = read_trained_model(model)
    base_directory = Path(out)
    if (base_directory / saving.CONFIG_FILE).exists() or (base_directory / GRAPH_FILE).exists():
        raise InputError(
            f"out must be a directory of numbered versions; {base_directory} is itself a model"
        )
    versions = list_saved_models(base_directory)
    if versions and not incompatible:
        _check_compatible(config, versions[-1])
    version_numbers = [int(path.name) for path in base_directory.glob("*") if path.name.isdecimal()]
    version_directory = base_directory / str(max(version_numbers, default=0) + 1)
    check_output_path(version_directory, is_directory=True)
    with explain_missing_extra():
        from keras_sed.export import saved_model

    logger.info("Converting to a float32 SavedModel, and verifying it")
    with write_atomically(version_directory, is_directory=True) as temporary_directory:
        saved_model.write_saved_model(config, trained_files, temporary_directory)
    return version_directory


def _check_compatible(config: DetectorConfig, latest_directory: Path) -> None:
    """Raise `InputError` if `config` would break the clients of the latest version."""
    remedy = (
        "Export to another directory, or once its clients are updated, pass --incompatible "
        "(incompatible=True)"
    )
    if not (latest_directory / EXTRA_DIRECTORY / saving.CONFIG_FILE).is_file():
        raise InputError(f"{latest_directory} is not a keras-sed model. {remedy}")
    latest_config, _ = saving.read_model(latest_directory / EXTRA_DIRECTORY)
    latest_interface = _get_client_interface(latest_config)
    changes = [
        f"{name}: {latest_interface[name]}, and now {value}"
        for name, value in _get_client_interface(config).items()
        if value != latest_interface[name]
    ]
    if changes:
        raise InputError(
            f"this model differs from {latest_directory}. {remedy}:{format_list(changes)}"
        )


def _get_client_interface(config: DetectorConfig) -> dict[str, object]:
    """Return the settings that clients depend on, by name."""
    return {
        "classes": list(config.classes),
        "sample_rate": config.front_end.sample_rate,
        "hop_samples": config.front_end.hop_samples,
        "clip_frames": config.front_end.clip_frames,
    }
