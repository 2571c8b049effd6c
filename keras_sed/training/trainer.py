"""`train`: load the data, fit a recipe's network, calibrate it, refit it and save the detector."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras

from keras_sed import models, recipes
from keras_sed.calibration import from_validation, search
from keras_sed.calibration.from_validation import CalibratedNetwork, InheritedThresholds
from keras_sed.data import pipeline
from keras_sed.data.discovery import Directories
from keras_sed.data.pipeline import Data
from keras_sed.data.points import check_model_point_classes
from keras_sed.inference.detector import Detector
from keras_sed.pretrained import PretrainedModel
from keras_sed.training import fine_tuning
from keras_sed.training.fine_tuning import ClassRetention
from keras_sed.training.fitting import FitResult, fit_training_set, refit_on_all_data
from keras_sed.training.run import TrainingRun, start_run
from keras_sed.training.verification import VerifierTrainer, recommend_pretrained
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

_REFIT_NOTE = (
    "These scores were measured before refitting, on the validation clips that also tuned the "
    "thresholds.\nThe saved weights were then refitted on all of the data, and have not been "
    "scored.\nTo score them, run `evaluate` on other recordings."
)


def train(
    data: Directories = (),
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    recipe: recipes.Recipe | PathLike | None = None,
    model: keras.Model | None = None,
    from_model: Detector | PathLike | None = None,
    pretrained: PathLike | PretrainedModel | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    tables: Mapping[PathLike, PathLike] | None = None,
    weak: Directories = (),
    unlabelled: Directories = (),
    negative: Directories = (),
    validation: Directories = (),
    validation_tables: Mapping[PathLike, PathLike] | None = None,
    seed: int = 0,
    skip_missing: bool = False,
    trust_detections: bool = False,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: bool = True,
    started: float | None = None,
    **settings: Any,
) -> Detector:
    """Train a detector, or fine-tune one, and tune its thresholds on a validation set.

    Ctrl-C, or a loss that is not finite, ends training early with the best weights so far. With
    neither `minutes` nor `epochs`, the recipe sets the budget: its epochs, or its minutes, which
    end early once the validation metric stops improving.

    Args:
        data: Directories, each a soundbank, or recordings with their labels.
        out: The model directory to write, which is checked before training starts. Until the run
            finishes, the same call resumes from `<out>.checkpoint`.
        overwrite: Whether to replace an existing model at `out`.
        recipe: A recipe, its name or its TOML file. Defaults to `compact`.
        model: A network to train in place of the recipe's, or a plain Keras model that
            `models.from_keras` accepts. Training starts from its weights, and changes a copy.
        from_model: A trained detector, or its directory, to fine-tune. Its recipe, weights and
            classes are the starting point, so `recipe` must be None.
        pretrained: `yamnet`, which is downloaded once, or the `.tflite` file of YAMNet, BirdNET or
            another model with embeddings. It verifies each candidate event, unless validation
            shows that it does not help. Defaults to that of `from_model`. Without `recipe`,
            YAMNet also selects the recipe `transfer`, if that suits the classes. With
            `recipe="transfer"`, it is only the backbone.
        minutes: The time limit of the whole call. The learning rate decays to zero within it.
        epochs: The number of epochs, as an alternative to `minutes`.
        tables: Strong or weak label tables, each mapped to the directory of its audio.
        weak: Directories that hold one subdirectory of recordings per class.
        unlabelled: Directories of audio without labels, for the mean teacher.
        negative: Directories of audio that contains none of the classes.
        validation: Directories to validate on, in place of a share of the training data.
        validation_tables: Label tables to validate on, each mapped to the directory of its audio.
        seed: Seeds the initial weights, the batch order, the mixtures and the augmentation.
        skip_missing: Whether to continue when a table names audio that does not exist.
        trust_detections: Whether to accept label tables that a detector wrote.
        callbacks: Additional Keras callbacks for `fit`. They are not used in refitting.
        verbose: Whether to show progress on standard error, and the scores on standard output.
        started: The `time.monotonic()` value that `minutes` counts from. Defaults to now.
        settings: Overrides of the recipe's settings, such as `batch_size=8`.

    Returns:
        The trained detector. Its `validation` attribute holds the validation scores.

    Raises:
        InputError: If the data or a setting is invalid, `minutes` is too short, or the checkpoint
            belongs to a different run.

    Example:
        ```python
        detector = keras_sed.train("sounds/", out="model/", minutes=5)
        fine_tuned = keras_sed.train("recordings/", from_model=detector, epochs=2)
        ```
    """
    run = start_run(
        recipe=recipe,
        model=model,
        from_model=from_model,
        pretrained=pretrained,
        settings=settings,
        minutes=minutes,
        epochs=epochs,
        start_time=time.monotonic() if started is None else started,
        output_directory=None if out is None else Path(out),
        overwrite=overwrite,
        seed=seed,
        verbose=verbose,
    )
    load_sources = partial(
        pipeline.load,
        data,
        tables=tables,
        weak=weak,
        unlabelled=unlabelled,
        negative=negative,
        validation=validation,
        validation_tables=validation_tables,
        skip_missing=skip_missing,
        trust_detections=trust_detections,
    )

    datasets, uses_replay = _load_data(run, load_sources)
    verifier = _start_verifier(run, datasets)
    datasets = verifier.data if verifier else datasets
    with closing(verifier) if verifier else nullcontext():
        fit_result = fit_training_set(run, datasets, callbacks, verifier, uses_replay=uses_replay)
        calibrated_network = _calibrate_on_validation(run, datasets, fit_result.model, verifier)
    is_refitted = refit_on_all_data(run, datasets, fit_result)
    detector, retention = _build_detector(
        run,
        datasets,
        fit_result,
        calibrated_network,
        verifier,
        is_refitted=is_refitted,
        uses_replay=uses_replay,
    )

    if out is not None:
        detector.save(out, overwrite=overwrite)
    _close_checkpoint(run)
    if verbose:
        _print_scores(detector, retention, is_refitted=is_refitted)
    return detector


def _load_data(run: TrainingRun, load_sources: Callable[..., Data]) -> tuple[Data, bool]:
    """Return the split data, and whether training also replays the base model's stored clips."""
    keras.utils.set_random_seed(run.seed)  # First, because tf.data combines this seed with its own.
    # The step count changes the seed, so that a resumed run does not repeat its first batches.
    data_seed = run.seed + (run.completed_steps << 32)
    load_split = partial(load_sources, recipe=run.recipe, seed=data_seed)
    base_model = run.base_model
    if base_model is None:
        return load_split(fallback_recipe=run.fallback_recipe), False

    data = load_split(known_classes=base_model.classes, base_record=base_model.record)
    check_model_point_classes(data.training_files, base_model.description)
    if not fine_tuning.needs_replay(data, base_model):
        return data, False
    replay_record = base_model.record.mark_validation_trained()
    if not fine_tuning.validates_on_stored_clips(data, base_model):
        data = replace(data, record=data.record | replay_record)
    elif data.all_files is not None:  # The caller did not choose the split, so it may change.
        logger.info("Splitting the data again, to keep replayed audio out of the validation set")
        data = load_split(known_classes=base_model.classes, base_record=replay_record)
    return replace(data, all_files=None), True


def _start_verifier(run: TrainingRun, data: Data) -> VerifierTrainer | None:
    """Start to encode the verifier's examples, if the run has a pretrained model."""
    if run.pretrained_model is None:
        recommend_pretrained(data)
        return None
    minutes = run.minutes or data.recipe.training.minutes
    return VerifierTrainer(run.pretrained_model, data, run.base_model, minutes)


def _calibrate_on_validation(
    run: TrainingRun, data: Data, model: models.Network, verifier: VerifierTrainer | None
) -> CalibratedNetwork:
    """Tune decoding on `data.validation`. A base class without events there keeps its settings."""
    seconds_by_class = data.training_files.compute_median_event_seconds()
    inherited_thresholds = None
    if base_model := run.base_model:
        base_seconds = base_model.calibration_set.event_seconds.tolist()
        base_seconds_by_class = dict(zip(base_model.classes, base_seconds, strict=True))
        seconds_by_class = base_seconds_by_class | seconds_by_class
        inherited_thresholds = InheritedThresholds(
            base_model.description.decoding, base_model.description.tag_thresholds
        )
    return from_validation.calibrate_network(
        model,
        data.recipe,
        data.classes,
        event_seconds=search.get_event_seconds(data.classes, seconds_by_class),
        train_batches=data.train,
        validation_batches=data.validation,
        inherited_thresholds=inherited_thresholds,
        groups=data.validation_groups,
        evidence_functions=verifier.fit_evidence_functions() if verifier else None,
        prefers_evidence=verifier is not None and verifier.rejects_unknown_sounds,
        adjust_scores=verifier.select_scores if verifier else None,
    )


def _build_detector(
    run: TrainingRun,
    data: Data,
    fit_result: FitResult,
    calibrated_network: CalibratedNetwork,
    verifier: VerifierTrainer | None,
    *,
    is_refitted: bool,
    uses_replay: bool,
) -> tuple[Detector, list[ClassRetention]]:
    """Return the detector with the final weights, and the retention of any base model's classes."""
    final_network, record = calibrated_network, data.record
    if is_refitted:
        final_network = calibrated_network.with_refitted_network(fit_result.model, data.train)
        record = record.add_trained(data.all_files or ())
    bandwidth_hz = from_validation.measure_bandwidth(data)

    retention: list[ClassRetention] = []
    stores_base_clips = False
    if base_model := run.base_model:
        retention = fine_tuning.measure_retention(base_model, calibrated_network, final_network)
        stores_base_clips = uses_replay or any(row.source != "validation" for row in retention)
        if stores_base_clips:
            final_network = final_network.with_calibration_set(
                fine_tuning.merge_calibration_sets(base_model, final_network.calibration_set)
            )
            bandwidth_hz = max(bandwidth_hz, base_model.description.bandwidth_hz)

    extra_files = fine_tuning.serialize_retention(retention) if retention else {}
    if verifier:
        final_network, verifier_files = verifier.finalize(final_network, is_refitted=is_refitted)
        extra_files |= verifier_files

    base_config = base_model.description if base_model else None
    detector = from_validation.assemble_detector(
        final_network,
        record,
        bandwidth_hz=bandwidth_hz,
        weak_classes=from_validation.find_weak_classes(data, base_config),
        is_refitted=is_refitted,
        stores_trained_clips=stores_base_clips,
        history=fit_result.history,
        extra_files=extra_files,
    )
    return detector, retention


def _close_checkpoint(run: TrainingRun) -> None:
    """Delete the checkpoint of a finished run, or log how to resume an interrupted one."""
    if run.checkpoint_path is None:
        return
    if run.stop_on_interrupt.is_interrupted:
        logger.info(
            "Training was interrupted. To resume from %s, repeat the run with overwrite=True "
            "(--overwrite)",
            run.checkpoint_path,
        )
    else:
        run.checkpoint_path.unlink(missing_ok=True)


def _print_scores(
    detector: Detector, retention: Sequence[ClassRetention], *, is_refitted: bool
) -> None:
    sections = []
    if validation_table := detector.description.format_validation():
        sections.append(validation_table)
    if is_refitted:
        sections.append(_REFIT_NOTE)
    if retention:
        sections.append(fine_tuning.format_retention(retention))
    if sections:
        print("\n\n".join(sections))
