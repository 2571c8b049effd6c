"""Fits a run's network within its budget: on the training set, and then on all of the data."""

import hashlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_sed import models
from keras_sed.calibration import from_validation
from keras_sed.data import pipeline
from keras_sed.data.clips import ClipSampler
from keras_sed.data.pipeline import Data
from keras_sed.models.distillation import Distillation
from keras_sed.models.optimizers import FusedAdam
from keras_sed.training import distribute, fine_tuning
from keras_sed.training.budgets import (
    Budget,
    BudgetPlan,
    StopOnPlateau,
    TimeBudget,
    get_step_count,
    plan_budget,
)
from keras_sed.training.callbacks import KeepBest, ProgressBar, Snapshots, StopOnNaN
from keras_sed.training.checkpoint import WriteCheckpoints
from keras_sed.training.initial_network import create_network
from keras_sed.training.run import TrainingRun
from keras_sed.training.verification import VerifierTrainer

logger = logging.getLogger(__name__)

# At most this much start-up time counts against the recipe's default `minutes`.
_MAX_STARTUP_SECONDS = 20.0
_MIN_RECOMMENDED_STEPS = 200
_MIN_PROGRESS_TO_REFIT = 0.9
_UNLIMITED_EPOCHS = 10**9
_REFIT_SEED_OFFSET = 1 << 31
_OPTIMIZERS = {"adam": FusedAdam, "muon": models.Muon}


@dataclass(frozen=True)
class FitResult:
    """The result of fitting on the training set. `refit_deadline` is None if no refit follows."""

    model: models.Network
    history: dict[str, list[float]]
    refit_deadline: float | None


def fit_training_set(
    run: TrainingRun,
    data: Data,
    user_callbacks: Sequence[keras.callbacks.Callback],
    verifier: VerifierTrainer | None,
    *,
    uses_replay: bool,
) -> FitResult:
    """Fit a new network on `data.train`, resuming from the checkpoint if there is one."""
    config, minutes, start_time = data.recipe.training, run.minutes, run.start_time
    uses_recipe_minutes = minutes is None and config.minutes > 0
    if uses_recipe_minutes:
        minutes = config.minutes
        # Reading a large corpus must not exhaust a budget that the user did not set.
        start_time = max(start_time, time.monotonic() - _MAX_STARTUP_SECONDS)
    verifier_seconds = verifier.reserved_seconds if verifier else 0.0
    start_time -= verifier_seconds

    train_batches, strategy = data.train, distribute.create_strategy(config.batch_size)
    with strategy.scope():
        model, monitor = _compile_network(run, data)
    if run.base_model and uses_replay:
        train_batches = fine_tuning.add_replay_examples(data, run.base_model)
        with strategy.scope():
            model.distillation = Distillation(run.base_model.scorer.model.copy())
            model.optimizer.learning_rate = config.learning_rate * run.replay_learning_rate_scale
    progress = run.checkpoint.progress if run.checkpoint else 0.0
    plan = plan_budget(model, data, minutes=minutes, start_time=start_time, progress=progress)

    stop_on_nan, snapshots = StopOnNaN(), Snapshots(plan.budget, config.checkpoints)
    # keep="last" relies on the learning rate's decay, which an aborted run does not complete.
    keep_best = KeepBest(
        monitor, prefer_last=lambda: config.keep == "last" and not _is_aborted(run, stop_on_nan)
    )
    callbacks = [stop_on_nan, keep_best, snapshots]
    if uses_recipe_minutes and isinstance(plan.budget, TimeBudget):
        callbacks.append(StopOnPlateau(plan.budget, monitor))
    callbacks += _set_up_checkpointing(run, data, model, plan.budget, keep_best, snapshots)

    history = _fit_within_budget(
        run,
        model,
        train_batches,
        plan,
        [*callbacks, *user_callbacks],
        validation_data=distribute.pad_batches_for_replicas(data.validation, model),
        initial_epoch=run.completed_steps // len(data.train),
        epochs=config.epochs if minutes is None else _UNLIMITED_EPOCHS,
    )
    if model.mean_teacher and data.validation is not None and config.keep == "best":
        logger.info("Mean teacher: keeping the %s's weights, which validated best", keep_best.role)
    if minutes and get_step_count(model) < _MIN_RECOMMENDED_STEPS:
        logger.warning(
            "The time limit allowed only %d training steps. Raise `minutes` (--minutes) for a more "
            "accurate model",
            get_step_count(model),
        )

    refit_deadline = None
    is_complete = plan.budget.progress >= _MIN_PROGRESS_TO_REFIT
    if plan.refit_seconds and is_complete and not _is_aborted(run, stop_on_nan):
        refit_deadline = time.monotonic() + plan.refit_seconds * plan.budget.duration_scale
        refit_deadline += verifier_seconds  # Calibration, which uses them, precedes the refit.
    model = _ensemble_snapshots(model, snapshots, keep_best.role, data)
    return FitResult(model, history, refit_deadline)


def refit_on_all_data(run: TrainingRun, data: Data, fit_result: FitResult) -> bool:
    """Continue fitting the model on both sets, if that is planned. Return whether it completed."""
    if fit_result.refit_deadline is None or data.all_files is None:
        return False
    logger.info("Thresholds are tuned. Refitting on the training and validation sets")
    config, stop_on_nan = data.recipe.training, StopOnNaN()
    budget = TimeBudget(
        fit_result.refit_deadline,
        warm_up=config.warm_up_share,
        decay=config.decay_share,
        ramp_share=0,
    )
    sampler = ClipSampler(data.all_files, data.recipe, training=True, previous=data.training_clips)
    batches = pipeline.create_training_dataset(
        sampler, data.recipe, len(data.classes), run.seed + _REFIT_SEED_OFFSET
    )
    plan = BudgetPlan(budget, refit_seconds=0)
    _fit_within_budget(
        run, fit_result.model, batches, plan, [stop_on_nan], epochs=_UNLIMITED_EPOCHS
    )
    return not _is_aborted(run, stop_on_nan)


def _compile_network(run: TrainingRun, data: Data) -> tuple[models.Network, str]:
    """Return the run's compiled network, and the name of the metric that selects weights."""
    training_config, teacher_config = data.recipe.training, data.recipe.teacher
    model = create_network(data, run.template, run.base_model)
    teacher = models.MeanTeacher(
        0,  # The budget sets the ramp's length at each step.
        weight=teacher_config.consistency_weight,
        decay=teacher_config.teacher_decay,
        noise=teacher_config.teacher_noise,
    )
    has_timed_events = bool(data.validation_files.strongly_labelled.count_events())
    # Validation loss rises with confidence even while detection improves; these metrics do not.
    frame_metric = keras.metrics.AUC(curve="PR", name="average_precision")
    tag_metric = keras.metrics.F1Score("macro", threshold=0.5, name="tag_f1")
    model.compile(
        optimizer=_OPTIMIZERS[training_config.optimizer](training_config.learning_rate),
        metrics=[frame_metric] if has_timed_events else None,
        tag_metrics=[tag_metric] if data.training_files.weak or not has_timed_events else [],
        mean_teacher=teacher if teacher_config.mean_teacher else None,
    )
    # TensorFlow traces a function twice if it creates variables, as a first step would.
    model.optimizer.build(model.trainable_weights)
    monitored_metric = frame_metric if has_timed_events else tag_metric
    return model, f"val_{monitored_metric.name}"


def _set_up_checkpointing(
    run: TrainingRun,
    data: Data,
    model: models.Network,
    budget: Budget,
    keep_best: KeepBest,
    snapshots: Snapshots,
) -> list[keras.callbacks.Callback]:
    """Restore the run's checkpoint, if any, and return the callbacks that write new ones."""
    if run.checkpoint_path is None:
        return []
    identity = run.identity | {"data": _compute_data_digest(data)}
    if run.checkpoint:
        run.checkpoint.check_same_run(run.checkpoint_path, identity)
        run.checkpoint.restore_state(model, keep_best, snapshots)
        logger.info(
            "Resuming from step %d, with %.0f%% of training complete",
            run.checkpoint.steps,
            100 * run.checkpoint.progress,
        )
    return [WriteCheckpoints(run.checkpoint_path, identity, budget, keep_best, snapshots)]


def _fit_within_budget(
    run: TrainingRun,
    model: models.Network,
    batches: tf.data.Dataset,
    plan: BudgetPlan,
    callbacks: Sequence[keras.callbacks.Callback],
    **fit_options: Any,
) -> dict[str, list[float]]:
    """Run `model.fit` until the budget ends or Ctrl-C is pressed, and return its history."""
    progress_bar = ProgressBar(plan.budget, plan.refit_seconds)
    first_callbacks = [plan.budget, run.stop_on_interrupt]
    if run.verbose:
        first_callbacks.append(progress_bar)
    try:
        with run.stop_on_interrupt.handle_sigint():
            return model.fit(
                distribute.pad_batches_for_replicas(batches, model),
                callbacks=[*first_callbacks, *callbacks],
                shuffle=False,
                verbose=0,
                **fit_options,
            ).history
    finally:
        progress_bar.close()


def _is_aborted(run: TrainingRun, stop_on_nan: StopOnNaN) -> bool:
    return run.stop_on_interrupt.is_interrupted or stop_on_nan.has_stopped


def _ensemble_snapshots(
    model: models.Network, snapshots: Snapshots, role: str, data: Data
) -> models.Network:
    """Return `model`, or its ensemble with the snapshots of `role` (student or teacher)."""
    if not snapshots.snapshots:
        return model
    members = [model.copy() for _ in snapshots.snapshots]
    for member, snapshot in zip(members, snapshots.snapshots, strict=True):
        member.set_weights(snapshot[role])
    members.append(model)
    for member in members:
        from_validation.fit_fusion(member, data)
    return models.Ensemble(members)


def _compute_data_digest(data: Data) -> str:
    """Hash the file names, labels and split. Checkpoints store this, so its form is fixed."""
    splits = [
        [
            (recording.path.name, recording.start, recording.end, recording.events)
            for recording in corpus
        ]
        for corpus in (data.training_files, data.validation_files)
    ]
    return hashlib.sha256(repr((data.classes, splits)).encode()).hexdigest()
