"""Streaming detection on live audio from a microphone, a pipe or a URL, with MQTT output."""

from keras_sed.listening.clip_store import ClipStore
from keras_sed.listening.home_assistant import HomeAssistantPublisher
from keras_sed.listening.listener import listen
from keras_sed.listening.messages import Gap, Heartbeat, Message, Notice, to_json
from keras_sed.listening.mqtt import Publisher
from keras_sed.listening.network import NetworkStream
from keras_sed.listening.sources import Microphone, Pipe, input_devices

__all__ = [
    "ClipStore",
    "Gap",
    "Heartbeat",
    "HomeAssistantPublisher",
    "Message",
    "Microphone",
    "NetworkStream",
    "Notice",
    "Pipe",
    "Publisher",
    "input_devices",
    "listen",
    "to_json",
]
