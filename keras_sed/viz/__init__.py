"""Plots of detections, errors, training curves and activations.

Each function draws on `ax`, or on the axes of a new figure, and returns the axes.
"""

from keras_sed.labels.colours import colours
from keras_sed.viz.activations import attention, branches, heat_maps
from keras_sed.viz.activity import activity
from keras_sed.viz.curves import history, precision_recall, thresholds
from keras_sed.viz.error_analysis import confusions, errors, onset_shifts
from keras_sed.viz.timeline import detections

__all__ = [
    "activity",
    "attention",
    "branches",
    "colours",
    "confusions",
    "detections",
    "errors",
    "heat_maps",
    "history",
    "onset_shifts",
    "precision_recall",
    "thresholds",
]
