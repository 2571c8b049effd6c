"""Fitting a verifier's head, whose cues are weighted by how well they do in cross-validation."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.utils.extmath import randomized_svd

from keras_sed.inference.verifier import VerifierHead, normalize_rows
from keras_sed.training.verifier_examples import ExampleSet
from keras_sed.types import FloatArray

_FOLD_COUNT = 4
_NUISANCE_RANK = 48
# A nuisance direction is damped once it holds more than this fraction of the in-class variance.
_NUISANCE_VARIANCE_SHARE = 0.02
_RIDGE_PENALTY = 0.3
_MIN_HELD_OUT_COUNT = 4

# The probe's reliability rises from 0 to 1 between these areas under the ROC curve.
MIN_AUC, _FULL_AUC = 0.7, 0.85
# The same for the similarity. Below this range, it only adds noise to the probe.
_SIMILARITY_AUC_RANGE = 0.8, 0.9
# Only the similarity rejects unknown sounds, so it outweighs the probe where it is reliable.
_SIMILARITY_WEIGHT, _PROBE_WEIGHT_REDUCTION = 2.0, 0.8
# Each cue's sigmoid is centred on this quantile of its values for true examples.
_CENTRE_QUANTILES = 0.25, 0.5
# Easy data would otherwise give a sigmoid so strict that it rejects any new recording.
_MAX_CENTRE, _MAX_SLOPE = 0.7, 18.0
_CUE_SCALE = 10.0  # It makes the default penalty of the logistic regression negligible.


class HeadFit(NamedTuple):
    """A head, and the area under the ROC curve of its better cue on held-out examples."""

    head: VerifierHead
    auc: float


def fit_head(examples: ExampleSet) -> HeadFit | None:
    """Fit a head. Return `None` if `examples` has too few groups to cross-validate it.

    The examples of the other classes stand in for unknown sounds, together with the negatives.
    """
    cues, targets = _cross_validate_cues(examples)
    if min(targets.sum(), (~targets).sum()) < _MIN_HELD_OUT_COUNT:
        return None
    aucs, slopes, centres = [], [], []
    for values, quantile in zip(cues.T, _CENTRE_QUANTILES, strict=True):
        regression = LogisticRegression(class_weight="balanced")
        regression.fit(_CUE_SCALE * values[:, None], targets)
        aucs.append(float(roc_auc_score(targets, values)))
        slopes.append(np.clip(_CUE_SCALE * regression.coef_.item(), 0, _MAX_SLOPE))
        centres.append(min(np.quantile(values[targets], quantile), _MAX_CENTRE))
    similarity = np.interp(aucs[0], _SIMILARITY_AUC_RANGE, (0, 1))
    probe = np.interp(aucs[1], (MIN_AUC, _FULL_AUC), (0, 1))
    weights = _SIMILARITY_WEIGHT * similarity, probe * (1 - _PROBE_WEIGHT_REDUCTION * similarity)
    head = replace(
        _fit_cues(examples),
        cue_weights=np.array(weights, np.float32),
        cue_slopes=np.array(slopes, np.float32),
        cue_centres=np.array(centres, np.float32),
    )
    return HeadFit(head, max(aucs))


def refit_head(head: VerifierHead, examples: ExampleSet) -> VerifierHead:
    """Fit the cues on more `examples`, and keep the scale of the evidence that `head` gives."""
    return replace(
        _fit_cues(examples),
        cue_weights=head.cue_weights,
        cue_slopes=head.cue_slopes,
        cue_centres=head.cue_centres,
    )


def _fit_cues(examples: ExampleSet) -> VerifierHead:
    """Fit the prototypes and the probe. The head's `cue_` fields are zeros."""
    profiles, targets = normalize_rows(examples.profiles), examples.targets.astype(np.float32)
    memberships = np.column_stack([targets, ~examples.targets.any(axis=1)]).astype(np.float32)
    means = memberships.T @ profiles / np.maximum(memberships.sum(axis=0), 1)[:, None]
    residuals = profiles - memberships / memberships.sum(axis=1, keepdims=True) @ means
    rank = min(_NUISANCE_RANK, *residuals.shape)
    _, singular_values, directions = randomized_svd(residuals, rank, n_iter=2, random_state=0)
    floor = _NUISANCE_VARIANCE_SHARE * np.square(residuals).sum() + 1e-9
    probe = Ridge(_RIDGE_PENALTY).fit(normalize_rows(examples.embeddings), targets)
    class_count, zeros = targets.shape[1], np.zeros(2, np.float32)
    head = VerifierHead(
        nuisance_directions=directions,
        nuisance_shares=1 - np.sqrt(floor / (singular_values**2 + floor)),
        prototypes=means[:class_count],
        probe_weights=probe.coef_.reshape(class_count, -1),
        probe_biases=np.reshape(probe.intercept_, class_count),
        cue_weights=zeros,
        cue_slopes=zeros,
        cue_centres=zeros,
    )
    return replace(head, prototypes=normalize_rows(targets.T @ head.whiten_profiles(profiles)))


def _cross_validate_cues(examples: ExampleSet) -> tuple[FloatArray, NDArray[np.bool_]]:
    """Return the held-out cues, shaped `(pairs, 2)`, and targets of each example and class."""
    cue_parts, target_parts = [np.zeros((0, 2), np.float32)], [np.zeros(0, bool)]
    folds = _assign_folds(examples)
    for fold in np.unique(folds):
        training_set, held_out_set = examples[folds != fold], examples[folds == fold]
        is_trained = training_set.targets.any(axis=0)
        if is_trained.any():
            head = _fit_cues(training_set)
            cues = head.compute_cues(held_out_set.profiles, held_out_set.embeddings)
            cue_parts.append(cues[:, is_trained].reshape(-1, 2))
            target_parts.append(held_out_set.targets[:, is_trained].ravel())
    return np.concatenate(cue_parts), np.concatenate(target_parts)


def _assign_folds(examples: ExampleSet) -> NDArray[np.intp]:
    """Deal the groups to the folds in the order of their main class, which stratifies them."""
    groups, group_indices = np.unique(examples.groups, return_inverse=True)
    class_counts = np.zeros((len(groups), examples.targets.shape[1]))
    np.add.at(class_counts, group_indices, examples.targets)
    main_classes = np.where(class_counts.any(axis=1), class_counts.argmax(axis=1), -1)
    ranks = main_classes.argsort(kind="stable").argsort()
    return ranks[group_indices] % _FOLD_COUNT
