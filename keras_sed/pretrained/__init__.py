"""Frozen pretrained models in TFLite files: embeddings and class scores, without TensorFlow."""

from keras_sed.pretrained.model import (
    PretrainedModel,
    PretrainedOutputs,
    is_pretrained,
    load_pretrained,
)

__all__ = ["PretrainedModel", "PretrainedOutputs", "is_pretrained", "load_pretrained"]
