"""Networks, their front end, and the Keras objects that train them.

Importing a network here adds it to Keras's registry, where recipes and saved models find it.
"""

# ruff: noqa: E402
from keras_sed.onednn import import_tensorflow

import_tensorflow()  # Before Keras, which imports TensorFlow.

from keras_sed.models.adamd import AdaMD
from keras_sed.models.building import build
from keras_sed.models.compact import Compact
from keras_sed.models.crnn import CRNN
from keras_sed.models.ensemble import Ensemble
from keras_sed.models.glu_crnn import GLUCRNN
from keras_sed.models.layers.preprocessing import LogMel
from keras_sed.models.mean_teacher import MeanTeacher
from keras_sed.models.network import Network
from keras_sed.models.optimizers import Muon
from keras_sed.models.transfer import Transfer
from keras_sed.models.wrapping import from_keras

__all__ = [
    "CRNN",
    "GLUCRNN",
    "AdaMD",
    "Compact",
    "Ensemble",
    "LogMel",
    "MeanTeacher",
    "Muon",
    "Network",
    "Transfer",
    "build",
    "from_keras",
]
