"""Training budgets: callbacks that track a run's progress, schedule its learning rate and end it.

The callbacks also work in a plain `model.fit`. `plan_budget` creates the budget of a `train` call.
"""

import logging
import math
import time
from collections.abc import Collection
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from keras_sed import recipes
from keras_sed.data.pipeline import Data
from keras_sed.errors import InputError
from keras_sed.models import Network
from keras_sed.models.kernels import has_gpu
from keras_sed.training.distribute import pad_batches_for_replicas

logger = logging.getLogger(__name__)

Logs: TypeAlias = dict[str, Any] | None

_MIN_WARM_UP_FACTOR = 0.05
# Reserved for tuning thresholds, scoring, saving and exiting the process.
_FINALIZATION_SECONDS = 6.0
# Refitting starts with empty caches, so a shorter refit would cost more than it gains.
_MIN_REFIT_SECONDS = 15.0
# Tracing the training step takes about this many times as long as tracing a validation step.
_TRAIN_TRACING_FACTOR = 4
# With this many clips in a batch per minute of budget, two cores give AdaMD about 2,000 steps.
_BATCH_CLIPS_PER_MINUTE = 0.4
_MIN_SHORT_RUN_BATCH_SIZE = 8
_SHORT_RUN_LEARNING_RATE = 0.003
# The logit of 0.08, a typical share of frames in which a class is active.
_SHORT_RUN_OUTPUT_BIAS = -2.5


class Budget(keras.callbacks.Callback):
    """Base class that sets the learning rate from `progress`, which subclasses raise from 0 to 1.

    Args:
        warm_up: The first share of the run, in which the learning rate rises linearly to the
            optimizer's.
        decay: The last share of the run, in which the learning rate falls linearly to zero.
        progress: The share that is already complete, if the run is resumed.
        ramp_share: The first share of the run, in which a mean teacher's loss weight ramps up.

    Attributes:
        duration_scale: The actual duration of the run relative to the planned one. It is below 1
            after `StopOnPlateau` has shortened the budget.
    """

    def __init__(
        self,
        *,
        warm_up: float = 0.0,
        decay: float = 0.0,
        progress: float = 0.0,
        ramp_share: float = 0.5,
    ) -> None:
        super().__init__()
        self.warm_up = warm_up
        self.decay = decay
        self.progress = progress
        self.ramp_share = ramp_share
        self.duration_scale = 1.0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._peak_learning_rate = float(self.model.optimizer.learning_rate.numpy())

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self.model.optimizer.learning_rate = self._peak_learning_rate * self._compute_rate_factor()
        if teacher := getattr(self.model, "mean_teacher", None):
            expected_step_count = max(int(teacher.steps.numpy()), 1) / max(self.progress, 1e-6)
            teacher.ramp_steps.assign(self.ramp_share * expected_step_count)

    def on_train_end(self, logs: Logs = None) -> None:
        self.model.optimizer.learning_rate = self._peak_learning_rate

    def _compute_rate_factor(self) -> float:
        """Return the learning rate at `progress`, relative to its peak."""
        factor = 1.0
        if self.warm_up:
            factor = min(factor, max(self.progress / self.warm_up, _MIN_WARM_UP_FACTOR))
        if self.decay:
            factor = min(factor, (1 - self.progress) / self.decay)
        return factor


class StepBudget(Budget):
    """Stop training after a number of optimizer steps.

    Args:
        steps: The total step count, including the steps before a run was resumed.
        schedule: The arguments of `Budget`.
    """

    def __init__(self, steps: int, **schedule: float) -> None:
        super().__init__(**schedule)
        self.steps = steps

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.progress = get_step_count(self.model) / self.steps
        if self.progress >= 1:
            self.model.stop_training = True


class TimeBudget(Budget):
    """Stop training before a deadline, with the learning rate decayed to zero.

    Args:
        deadline: A `time.monotonic()` value, in seconds.
        decay: The last share of the run, in which the learning rate falls linearly to zero.
        schedule: The other arguments of `Budget`.

    Example:
        ```python
        model.fit(data.train, epochs=1000, callbacks=[TimeBudget(time.monotonic() + 600)])
        ```
    """

    def __init__(self, deadline: float, *, decay: float = 0.4, **schedule: float) -> None:
        super().__init__(decay=decay, **schedule)
        self.deadline = deadline

    def limit_remaining_time(self, max_seconds: float) -> None:
        """Move the deadline to at most `max_seconds` from now, and rescale the schedule to it."""
        now = time.monotonic()
        self.deadline = min(self.deadline, now + max_seconds)
        self._progress_per_second = (1 - self.progress) / max(self.deadline - now, 1e-9)

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self.limit_remaining_time(math.inf)
        self._is_first_step = True

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._step_start_time = time.monotonic()
        remaining_seconds = max(self.deadline - self._step_start_time, 0)
        self.progress = 1 - remaining_seconds * self._progress_per_second
        super().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        now = time.monotonic()
        # The first step includes tracing, so it does not predict the duration of the next.
        next_step_seconds = 0 if self._is_first_step else now - self._step_start_time
        self._is_first_step = False
        if now + next_step_seconds >= self.deadline:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if time.monotonic() >= self.deadline:
            self.model.stop_training = True


class StopOnPlateau(keras.callbacks.Callback):
    """Shorten a time budget when a validation metric has stopped improving.

    One epoch's value is noisy, so the mean over the latest window is compared with the mean over
    the window before. The learning rate still decays to zero, in a fifth of the elapsed time.

    Args:
        budget: The budget to shorten.
        monitor: The name of a metric from 0 to 1, for which higher is better.
        window_share: The length of each window, as a share of the budget.
    """

    _MIN_IMPROVEMENT = 0.001
    _MAX_PROGRESS = 0.8
    _COOLDOWN_SHARE = 0.2
    # Above this score little can be gained, so the windows are shorter by the divisor.
    _SATURATED_SCORE = 0.99
    _SATURATED_WINDOW_DIVISOR = 2.5

    def __init__(self, budget: TimeBudget, monitor: str, window_share: float = 0.25) -> None:
        super().__init__()
        self.budget = budget
        self.monitor = monitor
        self.window_share = window_share

    def on_train_begin(self, logs: Logs = None) -> None:
        self._start_time = time.monotonic()
        self._start_progress = self.budget.progress
        self._scores_by_progress: dict[float, float] = {}
        self._has_shortened = False

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        score = (logs or {}).get(self.monitor)
        if self._has_shortened or score is None:
            return
        progress = self.budget.progress
        self._scores_by_progress[progress] = score
        if self._is_on_plateau(progress, score):
            logger.info("%s has stopped improving, so training will end early", self.monitor)
            elapsed_seconds = time.monotonic() - self._start_time
            self.budget.limit_remaining_time(self._COOLDOWN_SHARE * elapsed_seconds)
            self.budget.duration_scale = (1 + self._COOLDOWN_SHARE) * progress
            self._has_shortened = True

    def _is_on_plateau(self, progress: float, score: float) -> bool:
        window_share = self.window_share
        if score > self._SATURATED_SCORE:
            window_share /= self._SATURATED_WINDOW_DIVISOR
        if not self._start_progress + 2 * window_share <= progress < self._MAX_PROGRESS:
            return False
        recent_scores = self._select_scores(progress, window_share)
        previous_scores = self._select_scores(progress - window_share, window_share)
        if not previous_scores:
            return False
        return fmean(recent_scores) < fmean(previous_scores) + self._MIN_IMPROVEMENT

    def _select_scores(self, end_progress: float, window_share: float) -> list[float]:
        return [
            score
            for progress, score in self._scores_by_progress.items()
            if end_progress - window_share < progress <= end_progress
        ]


class BudgetPlan(NamedTuple):
    """The budget for fitting on the training set, and the time reserved for refitting after it."""

    budget: Budget
    refit_seconds: float


def get_step_count(model: keras.Model) -> int:
    """Return the number of steps that the optimizer of `model` has taken."""
    return int(model.optimizer.iterations.numpy())


def adapt_to_time_budget(recipe: recipes.Recipe, explicit_names: Collection[str]) -> recipes.Recipe:
    """Adapt a built-in recipe that counts in epochs to its `minutes`, if it trains on a CPU.

    The papers' settings assume many thousands of steps. A smaller batch fits more steps into the
    time, and a higher learning rate converges in fewer. With a prior output bias, none is spent on
    learning that events are rare.

    Args:
        recipe: A built-in recipe, with the caller's settings applied.
        explicit_names: The names of those settings, which are kept.
    """
    config = recipe.training
    if not config.minutes or recipes.load(recipe.name).training.minutes or has_gpu():
        return recipe
    candidates: dict[str, float] = {}
    batch_size = max(round(_BATCH_CLIPS_PER_MINUTE * config.minutes), _MIN_SHORT_RUN_BATCH_SIZE)
    if batch_size < config.batch_size:
        candidates |= {"batch_size": batch_size, "learning_rate": _SHORT_RUN_LEARNING_RATE}
    if "output_bias" in recipe.model:
        candidates["output_bias"] = _SHORT_RUN_OUTPUT_BIAS
    explicit_keys = {name.rpartition(".")[2] for name in explicit_names}
    settings = {key: value for key, value in candidates.items() if key not in explicit_keys}
    if settings:
        logger.info(
            "Chosen for %g minutes on a CPU (--set changes any): %s",
            config.minutes,
            ", ".join(f"{key}={value}" for key, value in settings.items()),
        )
    return recipes.load(recipe, settings)


def plan_budget(
    model: Network, data: Data, *, minutes: float | None, start_time: float, progress: float
) -> BudgetPlan:
    """Divide a run's time between fitting and refitting.

    Args:
        model: The compiled network, whose evaluation speed is measured for a time budget.
        data: The datasets and their recipe.
        minutes: The time limit of the whole run, or None to train for the recipe's epochs.
        start_time: The `time.monotonic()` value that `minutes` counts from.
        progress: The share that is already complete, if the run is resumed.
    """
    config = data.recipe.training
    schedule = {
        "warm_up": config.warm_up_share,
        "progress": progress,
        "ramp_share": data.recipe.teacher.ramp_share,
    }
    if minutes is None:
        decay = config.decay_share if config.always_decay else 0
        step_budget = StepBudget(config.epochs * len(data.train), decay=decay, **schedule)
        return BudgetPlan(step_budget, refit_seconds=0)

    available_seconds = _compute_deadline(model, data, start_time, minutes) - time.monotonic()
    refit_seconds = config.refit_share * available_seconds
    if data.all_files is None or config.checkpoints > 1 or refit_seconds < _MIN_REFIT_SECONDS:
        refit_seconds = 0
    deadline = time.monotonic() + (1 - progress) * (available_seconds - refit_seconds)
    return BudgetPlan(TimeBudget(deadline, decay=config.decay_share, **schedule), refit_seconds)


def _compute_deadline(model: Network, data: Data, start_time: float, minutes: float) -> float:
    """Return when fitting must stop for the last validation and calibration to end in time."""
    batches = data.train.take(1).cache() if data.validation is None else data.validation
    batch_count = sum(1 for _ in batches)  # This also fills the cache.
    first_batch = pad_batches_for_replicas(batches.take(1), model)
    tracing_seconds = _measure_evaluation_seconds(model, first_batch)
    batch_seconds = _measure_evaluation_seconds(model, first_batch)

    pass_count = 2 * data.recipe.training.checkpoints
    evaluation_seconds = pass_count * (tracing_seconds + batch_count * batch_seconds)
    margin_seconds = min(0.3 * minutes, 30)  # In case the machine's load has risen by then.
    reserved_seconds = evaluation_seconds + _FINALIZATION_SECONDS + margin_seconds
    deadline = start_time + 60 * minutes - reserved_seconds

    missing_seconds = time.monotonic() + _TRAIN_TRACING_FACTOR * tracing_seconds - deadline
    if missing_seconds > 0:
        min_minutes = minutes + missing_seconds / 60 + 0.2
        raise InputError(
            f"minutes={minutes:g} leaves no time to train, because start-up and calibration need "
            f"all of it. Set `minutes` (--minutes) to at least {min_minutes:.1f}"
        )
    return deadline


def _measure_evaluation_seconds(model: Network, batches: tf.data.Dataset) -> float:
    start_time = time.monotonic()
    model.evaluate(batches, verbose=0)
    return time.monotonic() - start_time
