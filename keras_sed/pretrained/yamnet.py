"""The download of Google's YAMNet (Apache-2.0), which is verified by its hash and cached."""

from pathlib import Path

from keras_sed.errors import InputError

# The file of Kaggle's google/yamnet/tfLite/classification-tflite/1, at the URL that MediaPipe pins.
URL = (
    "https://storage.googleapis.com/mediapipe-assets/"
    "yamnet_audio_classifier_with_metadata.tflite?generation=1661875980774466"
)
SHA256 = "10c95ea3eb9a7bb4cb8bddf6feb023250381008177ac162ce169694d05c317de"
FILENAME = "yamnet.tflite"


def download_model() -> Path:
    """Return the path of YAMNet's file in the user's cache, downloading it if necessary."""
    import pooch

    try:
        return Path(pooch.retrieve(URL, SHA256, FILENAME, pooch.os_cache("keras-sed")))
    except (OSError, ValueError) as error:
        cause = "it has the wrong hash" if "SHA256" in str(error) else type(error).__name__
        raise InputError(
            f"{FILENAME} could not be downloaded ({cause}). Download it from {URL} and pass its "
            "path instead of `yamnet`: as the model, or as pretrained (--pretrained FILE)"
        ) from error
