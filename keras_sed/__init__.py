"""Sound event detection: which sounds occur in audio, and when.

Public names are imported on first access, so that inference with an exported model never imports
TensorFlow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keras_sed import data as data
    from keras_sed import export as export
    from keras_sed import labels as labels
    from keras_sed import listening as listening
    from keras_sed import models as models
    from keras_sed import pretrained as pretrained
    from keras_sed import recipes as recipes
    from keras_sed import viz as viz
    from keras_sed.analysis.extraction import extract as extract
    from keras_sed.analysis.summary import summarize as summarize
    from keras_sed.batch.runner import detect as detect
    from keras_sed.calibration.from_audio import recalibrate as recalibrate
    from keras_sed.calibration.from_validation import calibrate as calibrate
    from keras_sed.data.checks import check as check
    from keras_sed.errors import InputError as InputError
    from keras_sed.evaluation.psds import psds as psds
    from keras_sed.evaluation.scoring import evaluate as evaluate
    from keras_sed.events import Event as Event
    from keras_sed.events import EventTable as EventTable
    from keras_sed.inference.detector import Detector as Detector
    from keras_sed.inference.loading import load as load
    from keras_sed.reviewing.page import review as review
    from keras_sed.searching.discovery import discover as discover
    from keras_sed.searching.query import search as search
    from keras_sed.training.ensembles import ensemble as ensemble
    from keras_sed.training.trainer import train as train

_SUBPACKAGES = ("data", "export", "labels", "listening", "models", "pretrained", "recipes", "viz")
_MODULE_BY_NAME = {
    "Detector": "inference.detector",
    "Event": "events",
    "EventTable": "events",
    "InputError": "errors",
    "calibrate": "calibration.from_validation",
    "check": "data.checks",
    "detect": "batch.runner",
    "discover": "searching.discovery",
    "ensemble": "training.ensembles",
    "evaluate": "evaluation.scoring",
    "extract": "analysis.extraction",
    "load": "inference.loading",
    "psds": "evaluation.psds",
    "recalibrate": "calibration.from_audio",
    "review": "reviewing.page",
    "search": "searching.query",
    "summarize": "analysis.summary",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    """Import a public name. Unlike `lazy_loader`, name the extra of a missing dependency."""
    from keras_sed.errors import explain_missing_extra

    with explain_missing_extra():
        if name in _SUBPACKAGES:
            return import_module(f"keras_sed.{name}")
        if name in _MODULE_BY_NAME:
            return getattr(import_module(f"keras_sed.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module 'keras_sed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_SUBPACKAGES, *_MODULE_BY_NAME])
