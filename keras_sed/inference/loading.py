"""Loading a `Detector` from a model directory, a SavedModel, a server or a classifier."""

import os
import sys
from collections.abc import Sequence
from copy import copy
from pathlib import Path

from keras_sed.errors import InputError, explain_missing_extra
from keras_sed.inference import saving
from keras_sed.inference.backends import pretrained, serving
from keras_sed.inference.class_selection import Threshold
from keras_sed.inference.detector import Detector
from keras_sed.inference.saving import DetectorConfig, ModelFiles
from keras_sed.inference.windowing import Scorer
from keras_sed.onednn import import_tensorflow
from keras_sed.pretrained import is_pretrained, load_pretrained
from keras_sed.types import PathLike


def load(model: PathLike) -> Detector:
    """Load a detector, and run its self-test.

    Args:
        model: A directory that `train` or `export` wrote; a TF Serving URL of the form
            `http://HOST:8501/v1/models/NAME`; or a pretrained classifier, which needs no training
            and has no self-test: `yamnet`, or the path of YAMNet's or BirdNET's `.tflite` file.

    Returns:
        The detector. Only a Keras model or a local SavedModel imports TensorFlow.

    Raises:
        InputError: If `model` is not a model, is damaged, or fails its self-test.
        ConnectionError: If the server does not respond.

    Example:
        ```python
        detector = keras_sed.load("model/")
        dog_detector = keras_sed.load("yamnet").with_classes(["Dog"])
        ```
    """
    _reject_keras_model(model)
    if _is_classifier(model):
        classifier = load_pretrained(model)
        description, files = pretrained.describe_classifier(classifier)
        features, classes = description.front_end, description.classes
        return Detector(
            description, files, pretrained.PretrainedScorer(features, classifier, classes)
        )
    with explain_missing_extra():
        predict = _open_saved_model(model)
        if predict is None:
            description, files = saving.read_model(Path(model))
            return create_detector(description, files, Path(model))
    description, files = serving.fetch_model(predict, model)
    scorer = serving.ServingScorer(description.front_end, predict)
    saving.run_self_test(scorer, description, files)
    return Detector(description, files, scorer)


def create_detector(
    description: DetectorConfig, files: ModelFiles, path: Path = Path()
) -> Detector:
    """Create a detector from a model directory's contents, and run its self-test.

    `path` names the model in error messages.
    """
    scorer = _create_scorer(description, files, path)
    if description.runtime != "pretrained":
        saving.run_self_test(scorer, description, files)
    return Detector(description, files, scorer)


def add_scoring_threads(detector: Detector, thread_count: int) -> Detector:
    """Return a detector that scores a recording's windows in `thread_count` threads.

    Only a non-causal TFLite export can. Any other `detector` is returned unchanged.
    """
    description = detector.description
    if thread_count == 1 or description.runtime != "tflite" or description.front_end.causal:
        return detector
    parallel_detector = copy(detector)
    parallel_detector.parallel_scorers = [
        _create_scorer(description, detector.files, Path()) for _ in range(thread_count - 1)
    ]
    return parallel_detector


def pickle_custom_objects(description: DetectorConfig, files: ModelFiles) -> bytes:
    """Serialize the user-defined classes that a child process needs to load a model, if any."""
    if description.runtime != "keras" or "keras" not in sys.modules:
        return b""
    from keras_sed.inference.backends import keras as keras_backend

    return keras_backend.pickle_custom_objects(files)


def register_custom_objects(content: bytes) -> None:
    """Define in this process the classes that `pickle_custom_objects` serialized in its parent."""
    if content:
        import_tensorflow()
        from keras_sed.inference.backends import keras as keras_backend

        keras_backend.register_custom_objects(content)


def resolve_detector(
    model: PathLike | Detector,
    threshold: Threshold | None,
    channel: int | None = None,
    classes: str | Sequence[str] = (),
) -> Detector:
    """Load `model` unless it is a detector, and apply the options that are not `None` or empty."""
    detector = model if isinstance(model, Detector) else load(model)
    detector = detector if threshold is None else detector.with_threshold(threshold)
    detector = detector.with_classes(classes) if classes else detector
    return detector if channel is None else detector.with_channel(channel)


def read_trained_model(model: Detector | PathLike) -> tuple[DetectorConfig, ModelFiles]:
    """Return the config and files of a Keras model, without loading it. Raise for an export."""
    _reject_keras_model(model)
    if _is_classifier(model):
        raise InputError(pretrained.format_unsupported_error("exported, fine-tuned or ensembled"))
    export_error = InputError(f"{model} is already an export: give the directory that train wrote")
    if isinstance(model, Detector):
        description, files = model.description, model.files
    elif saving.list_saved_models(Path(model)):
        raise export_error
    else:
        description, files = saving.read_model(Path(model))
    if description.runtime != "keras":
        raise export_error
    return description, files


def is_model(path: PathLike) -> bool:
    """Return whether `path` is a URL, a model directory or a classifier, as opposed to labels."""
    _reject_keras_model(path)
    return (
        _is_url(path)
        or _is_classifier(path)
        or Path(path, saving.CONFIG_FILE).exists()
        or bool(saving.list_saved_models(Path(path)))
    )


def _reject_keras_model(model: object) -> None:
    """Raise `InputError` for a Keras model or a `.keras` file, which lack classes and features."""
    is_file = isinstance(model, str | Path) and Path(model).suffix == ".keras"
    if hasattr(model, "get_weights") or (is_file and Path(str(model)).is_file()):
        raise InputError(
            f"expected a detector or a model directory; got the Keras model {model}. Make a "
            "detector of it with keras_sed.calibrate(keras_sed.models.from_keras(model), data), "
            "or train it with keras_sed.train(data, model=model)"
        )


def _is_classifier(model: Detector | PathLike) -> bool:
    """Return whether `model` is a pretrained classifier. `load` explains the name `birdnet`."""
    if isinstance(model, Detector):
        return model.description.runtime == "pretrained"
    if os.fspath(model).lower() == "birdnet":
        return not Path(model).exists()
    return is_pretrained(model) and not _is_url(model)


def _is_url(model: PathLike) -> bool:
    return os.fspath(model).lower().startswith(("http://", "https://"))


def _open_saved_model(model: PathLike) -> serving.PredictFunction | None:
    """Connect to a server or load the latest SavedModel version. Return `None` for other models."""
    if _is_url(model):
        from keras_sed.inference.backends.rest import RestClient

        return RestClient(os.fspath(model))
    version_directories = saving.list_saved_models(Path(model))
    if not version_directories:
        return None
    # Raises for a SavedModel that keras-sed did not export, before TensorFlow is imported.
    saving.read_model(version_directories[-1] / saving.EXTRA_DIRECTORY)
    from keras_sed.inference.backends.saved_model import load_predict_function

    return load_predict_function(version_directories[-1])


def _create_scorer(description: DetectorConfig, files: ModelFiles, path: Path) -> Scorer:
    """Import the backend of `description.runtime`, and create its scorer."""
    match description.runtime:
        case "keras":
            import_tensorflow()
            from keras_sed.inference.backends.keras import KerasScorer

            return KerasScorer.from_files(description.front_end, files)
        case "tflite":
            from keras_sed.inference.backends.tflite import TFLiteScorer

            return TFLiteScorer(description.front_end, files)
        case "coral":
            from keras_sed.inference.backends.tflite import TFLiteScorer, load_edge_tpu_encoder

            return TFLiteScorer(description.front_end, files, load_edge_tpu_encoder(path, files))
        case "pretrained":
            return pretrained.PretrainedScorer.from_files(description, files)
        case "serving":
            raise InputError(
                f"{path} only describes a model: give the directory with {saving.GRAPH_FILE}"
            )
