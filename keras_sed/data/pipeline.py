"""The `tf.data` input pipeline, from data directories to augmented batches of log-mels."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from keras_sed import recipes
from keras_sed.data import discovery, splits
from keras_sed.data.auto_config import configure_from_data, suits_yamnet_features
from keras_sed.data.clips import ClipSampler
from keras_sed.data.corpus import Corpus
from keras_sed.data.discovery import Directories
from keras_sed.data.points import check_point_classes
from keras_sed.data.provenance import (
    AudioSet,
    TrainingRecord,
    exclude_trained_audio,
    warn_if_incomplete,
)
from keras_sed.data.reviews import list_training_only_reviews
from keras_sed.errors import InputError
from keras_sed.models import LogMel
from keras_sed.models.losses import Targets
from keras_sed.recipes import Augmentation, Recipe, Training
from keras_sed.recipes.config import CLIP_KINDS, ClipKind
from keras_sed.report import format_html_table
from keras_sed.types import PathLike

logger = logging.getLogger(__name__)

# Log-mels, and a dictionary of their `Targets`.
Batch: TypeAlias = tuple[tf.Tensor, dict[str, tf.Tensor]]

# A class with fewer validation examples than this gets a warning.
_MIN_VALIDATION_EXAMPLES = 4
# With one recording alone, batch normalisation's statistics would identify it.
_MIN_BAGS_PER_BATCH = 2


@dataclass(frozen=True)
class Data:
    """Training and validation sets for `model.fit`, as `load` returns them.

    Each batch is a pair: log-mels shaped `(batch, frames, mels)`, and a dictionary of `Targets`.

    Attributes:
        train: One epoch. Each iteration has a new order, new mixtures and new augmentation.
        validation: The same batches on every iteration; or `None` if nothing could be held out.
        classes: The class names, in the order of the targets' last axis.
        recipe: The recipe, including the settings that were chosen from the data.
        training_files: The recordings behind `train`.
        validation_files: The recordings behind `validation`.
        all_files: The recordings before the split; or `None` if no split was made.
        record: Identifies the audio that a model fitted on `train` is trained and validated on.
        validation_groups: For each clip of `validation`, the source recording of each class.
        training_clips: The sampler behind `train`, which holds the cached audio and spectra.

    Example:
        ```python
        data = keras_sed.data.load("sounds/")
        log_mels, targets = next(iter(data.train))
        ```
    """

    train: tf.data.Dataset
    validation: tf.data.Dataset | None
    classes: tuple[str, ...]
    recipe: Recipe
    training_files: Corpus
    validation_files: Corpus
    all_files: Corpus | None = None
    record: TrainingRecord = field(default_factory=TrainingRecord)
    validation_groups: Sequence[Sequence[str]] | None = field(default=None, repr=False)
    training_clips: ClipSampler | None = field(default=None, repr=False)

    def _repr_html_(self) -> str:
        corpora = self.training_files, self.validation_files
        event_counts = [corpus.count_events() for corpus in corpora]
        rows = [(name, *(str(counts[name]) for counts in event_counts)) for name in self.classes]
        rows.append(("(minutes)", *(f"{corpus.seconds / 60:.1f}" for corpus in corpora)))
        caption = f"Examples for {self.recipe.name}, in {len(self.train)} batches an epoch"
        return format_html_table([("class", "training", "validation"), *rows], caption)


class _ClipBatch(NamedTuple):
    """A batch before augmentation. `kinds` holds each clip's index into `CLIP_KINDS`."""

    log_mels: tf.Tensor
    targets: Targets
    kinds: tf.Tensor


def load(
    folders: Directories = (),
    *,
    recipe: Recipe | PathLike | None = None,
    tables: Mapping[PathLike, PathLike] | None = None,
    weak: Directories = (),
    unlabelled: Directories = (),
    negative: Directories = (),
    validation: Directories = (),
    validation_tables: Mapping[PathLike, PathLike] | None = None,
    seed: int = 0,
    skip_missing: bool = False,
    trust_detections: bool = False,
    known_classes: Sequence[str] = (),
    base_record: TrainingRecord | None = None,
    fallback_recipe: Recipe | None = None,
    **settings: Any,
) -> Data:
    """Load, validate and split training data, and build its `tf.data` pipelines.

    Args:
        folders: Data directories. Each is a soundbank, recordings with their label files, one
            subdirectory per class, or a DESED download.
        recipe: A recipe, its name or its file. Default: `compact`.
        tables: Maps each strong or weak label table to the directory that holds its audio.
        weak: Directories with one subdirectory of recordings per class.
        unlabelled: Directories of audio without labels, for the mean teacher.
        negative: Directories of audio that contains none of the classes.
        validation: Directories to validate on, instead of a held-out share of the training data.
        validation_tables: Like `tables`, for validation.
        seed: The random seed of the order, the mixtures and the augmentation. The recipe's
            `split_seed` sets the split, so that runs with several seeds can form an ensemble.
        skip_missing: Continue when labels name audio that is missing.
        trust_detections: Accept label files that a detector wrote.
        known_classes: The classes of a base model. They come first, and need no examples.
        base_record: The training record of that model. Validation excludes its `trained` audio.
        fallback_recipe: Replaces `recipe` if YAMNet's features do not suit the classes.
        settings: Overrides of the recipe, such as `batch_size=8` or `rename={"pup": "dog"}`.

    Returns:
        The training and validation sets, with their classes and the completed recipe.

    Raises:
        InputError: If audio or labels are missing, unreadable or contradictory, or a class has no
            examples. `keras_sed.check` lists every such problem.

    Example:
        ```python
        data = keras_sed.data.load("sounds/", recipe="adamd", batch_size=8)
        model.fit(data.train, validation_data=data.validation, epochs=10)
        ```
    """
    recipe = recipes.load(recipe, settings)
    use_unlabelled = recipe.teacher.mean_teacher or "mean_teacher" in recipe.from_data
    if unlabelled and not use_unlabelled:
        raise InputError(
            "unlabelled audio (--unlabelled) needs a mean teacher: set mean_teacher=true, "
            "or use the recipe glu_crnn_mean_teacher"
        )
    load_corpus = partial(
        discovery.load_corpus, skip_missing=skip_missing, trust_detections=trust_detections
    )
    sources = discovery.collect_sources(
        folders, tables=tables, weak=weak, unlabelled=unlabelled, negative=negative
    )
    corpus = load_corpus(
        sources, recipe.reading, use_unlabelled=use_unlabelled, known_classes=known_classes
    )
    corpus.require_examples(known_classes)
    if fallback_recipe:
        verdict = "suit"
        if not suits_yamnet_features(corpus, fallback_recipe):
            recipe, verdict = recipes.load(fallback_recipe, settings), "do not suit"
        logger.info("YAMNet's features %s these classes, so the recipe is %s", verdict, recipe.name)
    recipe, corpus = configure_from_data(recipe, corpus)

    base_record = base_record or TrainingRecord()
    validation_sources = discovery.collect_sources(validation, tables=validation_tables)
    if validation_sources:
        reading = replace(recipe.reading, classes=())
        validation_corpus = load_corpus(
            validation_sources, reading, use_unlabelled=False, known_classes=corpus.classes
        )
        timed_classes = corpus.strongly_labelled.count_events()
        check_point_classes(
            validation_corpus, timed_classes, corpus.find_point_classes(), "the training data"
        )
        training_corpus, validation_corpus = splits.apply_validation_split(
            corpus, exclude_trained_audio(validation_corpus, base_record)
        )
    else:
        warn_if_incomplete(base_record)
        reviews = AudioSet.from_recordings(list_training_only_reviews(corpus, known_classes))
        training_corpus, validation_corpus = splits.split_for_recipe(
            corpus, recipe, base_record.trained | reviews
        )
    record = TrainingRecord(
        trained=AudioSet.from_recordings(training_corpus),
        validated=AudioSet.from_recordings(validation_corpus),
    )

    training_clips = ClipSampler(training_corpus, recipe, training=True)
    validation_clips = ClipSampler(validation_corpus, recipe, training=False)
    _log_summary(training_corpus, validation_corpus, training_clips, recipe)
    class_count = len(corpus.classes)
    training_dataset = create_training_dataset(training_clips, recipe, class_count, seed)
    validation_dataset = None
    if len(validation_clips):
        validation_dataset = create_validation_dataset(validation_clips, recipe, class_count)
    return Data(
        train=training_dataset,
        validation=validation_dataset,
        classes=corpus.classes,
        recipe=recipe,
        training_files=training_corpus,
        validation_files=validation_corpus,
        all_files=corpus if len(validation_clips) and not validation_sources else None,
        record=base_record | record,
        validation_groups=list_validation_groups(validation_clips, recipe),
        training_clips=training_clips,
    )


def create_training_dataset(
    clips: ClipSampler, recipe: Recipe, class_count: int, seed: int
) -> tf.data.Dataset:
    """Create one epoch of `Batch`es, with a new order and new augmentation on each iteration."""
    config = recipe.augmentation
    eligibility_by_kind = tf.constant([kind in config.masked_kinds for kind in CLIP_KINDS])

    @tf.autograph.experimental.do_not_convert
    def augment_batch(batch: _ClipBatch, draw: tf.Tensor) -> Batch:
        log_mels, targets = batch.log_mels, batch.targets
        if config.activity_detection:
            targets = detect_activity(log_mels, targets, config.activity_threshold)
        if config.spec_augment:
            is_eligible = tf.gather(eligibility_by_kind, batch.kinds)
            log_mels = apply_spec_augment(log_mels, [draw, seed], config, is_eligible)
        return log_mels, targets.to_dict()

    indices = _create_index_dataset(clips, compute_batch_shares(clips, recipe.training), seed)
    examples = tf.data.Dataset.zip(indices, _create_draw_dataset(seed))
    index_batches = examples.batch(recipe.training.batch_size)
    batches = _load_batches(clips, index_batches, recipe, class_count, expand_bags=True)
    batches_with_draws = tf.data.Dataset.zip(batches, _create_draw_dataset(seed))
    return _prefetch_batches(batches_with_draws.map(augment_batch))


def create_validation_dataset(
    clips: ClipSampler, recipe: Recipe, class_count: int
) -> tf.data.Dataset:
    """Create a cached dataset of `Batch`es, which is the same on each iteration."""
    groups = tf.ragged.constant(order_validation_clips(clips, recipe))
    index_batches = tf.data.Dataset.from_tensor_slices((groups, tf.zeros_like(groups)))
    batches = _load_batches(clips, index_batches, recipe, class_count, expand_bags=False)
    batches = batches.map(lambda batch: (batch.log_mels, batch.targets.to_dict()))
    return _prefetch_batches(batches).cache()


def order_validation_clips(clips: ClipSampler, recipe: Recipe) -> list[list[int]]:
    """Return the clip indices of each validation batch.

    A detector stores the first clips, so the order is shuffled to make them representative. Weak
    clips come last, if there are strong ones.
    """
    order = np.random.default_rng(recipe.training.split_seed).permutation(len(clips))
    if CLIP_KINDS.index("strong") in clips.kinds:
        order = order[np.argsort(clips.kinds[order] == CLIP_KINDS.index("weak"), kind="stable")]
    return _group_indices(clips, order.tolist(), recipe.training.batch_size)


def list_validation_groups(clips: ClipSampler, recipe: Recipe) -> list[list[str]]:
    """Return `Data.validation_groups`."""
    batches = order_validation_clips(clips, recipe)
    return [clips.list_source_groups(index) for batch in batches for index in batch]


def compute_batch_shares(clips: ClipSampler, config: Training) -> dict[ClipKind, int]:
    """Compute the number of clips of each kind in a batch: at least 1 of each kind in `clips`."""
    kinds = [CLIP_KINDS[index] for index in np.unique(clips.kinds)]
    if config.batch_size < len(kinds):
        raise InputError(
            f"batch_size must be at least {len(kinds)}, to hold {', '.join(kinds)} clips; "
            f"got {config.batch_size}"
        )
    # Sainte-Laguë apportionment of the remaining clips.
    counts = dict.fromkeys(kinds, 1)
    for _ in range(config.batch_size - len(kinds)):
        next_kind = min(kinds, key=lambda kind: (counts[kind] + 0.5) / config.get_batch_parts(kind))
        counts[next_kind] += 1
    return counts


def detect_activity(log_mels: tf.Tensor, targets: Targets, threshold: float) -> Targets:
    """Convert tags to pseudo-strong targets, positive where energy exceeds `threshold`.

    This is the activity detection of Lim et al. Energy is a frame's mean log-mel, scaled from 0 to
    1 over the clip's unpadded frames. Classes that have strong labels are unchanged.
    """
    energy, is_unpadded = tf.reduce_mean(log_mels, 2), targets.present > 0
    min_energy = tf.reduce_min(tf.where(is_unpadded, energy, energy.dtype.max), 1, keepdims=True)
    max_energy = tf.reduce_max(tf.where(is_unpadded, energy, energy.dtype.min), 1, keepdims=True)
    activity = tf.cast(energy - min_energy > threshold * (max_energy - min_energy), tf.float32)
    weak_only_tags = targets.weak * (1 - tf.reduce_max(targets.mask, 1))
    pseudo_label_mask = weak_only_tags[:, None] * targets.present[..., None]
    return targets._replace(
        strong=targets.strong + pseudo_label_mask * activity[..., None],
        mask=targets.mask + pseudo_label_mask,
    )


def apply_spec_augment(
    log_mels: tf.Tensor, seed: tf.Tensor, config: Augmentation, is_eligible: tf.Tensor | bool = True
) -> tf.Tensor:
    """Apply SpecAugment: set random bands and frames to 0, the mean of a clip's log-mels.

    Each example for which `is_eligible` holds is masked independently, with probability
    `config.masked_share`. The result depends only on `seed`, a pair of integers.
    """
    batch_size = tf.shape(log_mels)[0]
    frame_count, band_count = log_mels.shape[1:]
    seeds = tf.random.split(seed, 3)
    is_selected = tf.random.stateless_uniform([batch_size], seeds[0]) < config.masked_share
    time_mask = _sample_span_mask(
        batch_size, frame_count, config.time_masks, config.time_mask_frames, seeds[1]
    )
    frequency_mask = _sample_span_mask(
        batch_size, band_count, config.frequency_masks, config.frequency_mask_bands, seeds[2]
    )
    mask = time_mask[:, :, None] | frequency_mask[:, None]
    return tf.where((is_selected & is_eligible)[:, None, None] & mask, 0.0, log_mels)


def _sample_span_mask(
    batch_size: tf.Tensor, axis_size: int, span_count: int, max_length: int, seed: tf.Tensor
) -> tf.Tensor:
    """Return a `(batch_size, axis_size)` mask of `span_count` spans, each 0 to `max_length`."""
    draws = tf.random.stateless_uniform([2, batch_size, span_count, 1], seed)
    lengths = tf.floor(draws[0] * min(max_length + 1, axis_size))
    starts = tf.floor(draws[1] * (axis_size - lengths))
    positions = tf.range(axis_size, dtype=tf.float32)
    return tf.reduce_any((positions >= starts) & (positions < starts + lengths), 1)


def _create_index_dataset(
    clips: ClipSampler, batch_shares: Mapping[ClipKind, int], seed: int
) -> tf.data.Dataset:
    """Create one epoch of clip indices, interleaved so that each batch has `batch_shares`.

    The epoch ends when every strong and weak clip has been used. Kinds that run out are repeated.
    """
    indices_by_kind = {
        kind: np.flatnonzero(clips.kinds == CLIP_KINDS.index(kind)) for kind in batch_shares
    }
    datasets_by_kind = {
        kind: tf.data.Dataset.from_tensor_slices(indices).shuffle(len(indices), seed=seed)
        for kind, indices in indices_by_kind.items()
    }
    if len(batch_shares) == 1:
        return next(iter(datasets_by_kind.values()))
    epoch_kinds = batch_shares.keys() & {"strong", "weak"} or {"negative"}
    batch_count = max(
        math.ceil(len(indices_by_kind[kind]) / share)
        for kind, share in batch_shares.items()
        if kind in epoch_kinds
    )
    share_datasets = tuple(
        datasets_by_kind[kind].repeat().batch(share) for kind, share in batch_shares.items()
    )
    batches = tf.data.Dataset.zip(share_datasets).take(batch_count)
    dataset = batches.map(lambda *shares: tf.concat(shares, 0)).unbatch()
    clip_count = batch_count * sum(batch_shares.values())
    return dataset.apply(tf.data.experimental.assert_cardinality(clip_count))


def _create_draw_dataset(seed: int) -> tf.data.Dataset:
    """Create an endless dataset of random integers, which differ on each iteration."""
    return tf.data.Dataset.random(seed=seed, rerandomize_each_iteration=True)


def _group_indices(clips: ClipSampler, order: list[int], batch_size: int) -> list[list[int]]:
    """Group clip indices into batches of `batch_size`, which grow to hold each bag whole."""
    groups: list[list[int]] = []
    for index in order:
        bag = clips.get_bag(index) or [index]
        if index == bag[0]:
            if not groups or len(groups[-1]) >= batch_size:
                groups.append([])
            groups[-1] += bag
    return groups


def _expand_bags(clips: ClipSampler, examples: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Replace the `(index, draw)` pairs that are clips of bags by whole bags.

    Bags are added until they have as many clips as they replace, so a batch stays bounded.
    """
    expanded_examples = []
    draw_by_bag = {}
    for index, draw in examples:
        if bag := clips.get_bag(index):
            draw_by_bag[tuple(bag)] = draw
        else:
            expanded_examples.append((index, draw))
    for bag_count, (indices, draw) in enumerate(draw_by_bag.items()):
        if bag_count >= _MIN_BAGS_PER_BATCH and len(expanded_examples) >= len(examples):
            break
        expanded_examples += [(index, draw) for index in indices]
    return expanded_examples


def _load_batches(
    clips: ClipSampler,
    index_batches: tf.data.Dataset,
    recipe: Recipe,
    class_count: int,
    *,
    expand_bags: bool,
) -> tf.data.Dataset:
    """Map batches of clip indices and random draws to `_ClipBatch`es."""
    front_end, frame_count = LogMel(recipe.features), recipe.features.clip_frames
    target_shapes: dict[str, tuple[int, ...]] = {
        "strong": (frame_count, class_count),
        "mask": (frame_count, class_count),
        "weak": (class_count,),
        "present": (frame_count,),
        "untimed": (),
    }
    if clips.has_bags:
        target_shapes |= {"recording_id": (), "recording_tags": (class_count,)}

    def load_arrays(indices: np.ndarray, draws: np.ndarray) -> list[np.ndarray]:
        examples = list(zip(indices.tolist(), draws.tolist(), strict=True))
        if expand_bags:
            examples = _expand_bags(clips, examples)
        batch = [clips.get_example(index, draw) for index, draw in examples]
        return [
            clips.kinds[[index for index, _ in examples]].astype(np.int64),
            np.stack([clips.compute_mel_power(clip.signal) for clip in batch]),
            *(np.stack([getattr(clip.targets, name) for clip in batch]) for name in target_shapes),
        ]

    @tf.autograph.experimental.do_not_convert
    def load_batch(indices: tf.Tensor, draws: tf.Tensor) -> _ClipBatch:
        dtypes = [tf.int64, tf.float32, *[tf.float32] * len(target_shapes)]
        kinds, power, *arrays = tf.numpy_function(load_arrays, [indices, draws], dtypes)
        targets = {
            name: tf.ensure_shape(array, (None, *shape))
            for (name, shape), array in zip(target_shapes.items(), arrays, strict=True)
        }
        power = tf.ensure_shape(power, (None, frame_count, recipe.features.mels))
        return _ClipBatch(
            log_mels=front_end.compress_power(power),
            targets=Targets(**targets),
            kinds=tf.ensure_shape(kinds, (None,)),
        )

    return index_batches.map(load_batch, os.cpu_count())


def _prefetch_batches(batches: tf.data.Dataset) -> tf.data.Dataset:
    # With TensorFlow 2.22's autotuner, an epoch often stalls for seconds, until its next round.
    options = tf.data.Options()
    options.autotune.enabled = False
    return batches.prefetch(2).with_options(options)


def _log_summary(
    training: Corpus, validation: Corpus, training_clips: ClipSampler, recipe: Recipe
) -> None:
    """Log the split and the composition of a batch, and warn of an inadequate validation set."""
    logger.info("Training data: %s", training)
    logger.info("Validation data: %s", validation)
    batch_shares = compute_batch_shares(training_clips, recipe.training)
    if len(batch_shares) > 1:
        composition = ", ".join(f"{count} {kind}" for kind, count in batch_shares.items())
        logger.info("Clips in a batch: %s", composition)
    for rule in training.describe_annotation_rules():
        logger.info(rule)
    counts = validation.count_events()
    rare_classes = [name for name in validation.classes if counts[name] < _MIN_VALIDATION_EXAMPLES]
    if rare_classes:
        logger.warning(
            "Validation has very few examples (%s), so its score is unreliable. Evaluate the "
            "detector on new recordings before you rely on it",
            ", ".join(f"{name} {counts[name]}" for name in rare_classes),
        )
    if always_present_classes := validation.find_always_present_classes():
        logger.warning(
            "Every validation clip has %s, so its score cannot show false positives",
            ", ".join(always_present_classes),
        )
