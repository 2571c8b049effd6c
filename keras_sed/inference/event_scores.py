"""The logistic model that gives a candidate event its score, a calibrated probability."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass
from scipy.special import logit

from keras_sed.events import Event
from keras_sed.inference.candidates import Candidates
from keras_sed.recipes.config import STRICT_CONFIG

# Returns a verifier's term in a candidate's logit. It is at most 0, like a log-probability, so a
# candidate that is under its threshold without the term is never verified.
EvidenceFunction: TypeAlias = Callable[[Event], float]

_MIN_PROBABILITY = 1e-6


@dataclass(frozen=True, config=STRICT_CONFIG)
class ScoreModel:
    """The weights of the terms in the logit of one class's candidates. The defaults give the peak.

    Attributes:
        bias: The constant term.
        peak_weight: The weight of the logit of the peak frame score.
        mean_weight: The weight of the logit of the mean frame score.
        share_weight: The weight of the logarithm of the class's share of all classes' scores.
        evidence_weight: The weight of the verifier's evidence.
    """

    bias: float = 0.0
    peak_weight: NonNegativeFloat = 1.0
    mean_weight: NonNegativeFloat = 0.0
    share_weight: NonNegativeFloat = 0.0
    evidence_weight: NonNegativeFloat = 0.0

    def compute_logits(self, features: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the logits, without evidence, of candidates with these `compute_features`."""
        peak, mean, share = features
        return (
            self.bias
            + self.peak_weight * peak
            + self.mean_weight * mean
            + self.share_weight * share
        )


def compute_features(candidates: Candidates) -> NDArray[np.float64]:
    """Return the peak, mean and share terms of `ScoreModel`, shaped `(3, candidates)`."""
    means, total_means = np.maximum(candidates.compute_means(), _MIN_PROBABILITY)
    probabilities = np.clip([candidates.peaks, means], _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.vstack([logit(probabilities), np.log(means / total_means)])
