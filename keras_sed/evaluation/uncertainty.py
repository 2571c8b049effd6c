"""The confidence interval of the macro event F1, by the jackknife over independent sources.

Events of one recording share its background and its individuals, so they are resampled together.
Unlike the bootstrap, the jackknife needs no random numbers, and its cost is linear in the events.
"""

import numpy as np
from scipy.special import stdtrit

from keras_sed.report import Interval

CONFIDENCE = 0.95


def compute_f1_interval(
    group_ids: np.ndarray, class_indices: np.ndarray, is_reference: np.ndarray, is_match: np.ndarray
) -> Interval | None:
    """Return the interval of the macro F1, or `None` if under two groups have references.

    Each array has one entry for each reference event and each detection. `is_match` is true for
    both events of a matched pair.
    """
    _, group_indices = np.unique(group_ids, return_inverse=True)
    if len(np.unique(group_indices[is_reference])) < 2:
        return None
    group_count, class_count = group_indices.max() + 1, class_indices.max() + 1
    cell_ids, cell_indices = np.unique(
        group_indices * class_count + class_indices, return_inverse=True
    )
    cell_groups, cell_classes = np.divmod(cell_ids, class_count)

    def count_events(indices: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(indices, mask) for mask in (None, is_reference, is_match)])

    def compute_f1_terms(counts: np.ndarray) -> np.ndarray:
        """Return each class's terms in the numerator and the denominator of the macro F1."""
        event_counts, reference_counts, matched_counts = counts
        return np.array([matched_counts / np.maximum(event_counts, 1), reference_counts > 0])

    class_counts = count_events(class_indices)
    class_terms = compute_f1_terms(class_counts)
    remaining_counts = class_counts[:, cell_classes] - count_events(cell_indices)
    changes = compute_f1_terms(remaining_counts) - class_terms[:, cell_classes]
    f1_sum, scored_class_count = class_terms.sum(axis=1)
    leave_one_out_f1 = (f1_sum + np.bincount(cell_groups, changes[0])) / (
        scored_class_count + np.bincount(cell_groups, changes[1])
    )
    standard_error = np.sqrt((group_count - 1) * leave_one_out_f1.var())
    radius = stdtrit(group_count - 1, (1 + CONFIDENCE) / 2) * standard_error
    low, high = np.clip(f1_sum / scored_class_count + np.array([-radius, radius]), 0, 1).round(4)
    return Interval(float(low), float(high), int(group_count))
