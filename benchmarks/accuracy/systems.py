"""The systems that the benchmark compares, and the tasks that each one runs on."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.accuracy.tasks import COLLAR_SECONDS

_ALL_TASKS = tuple(COLLAR_SECONDS)


class System(NamedTuple):
    """A system's name in tables, and its default seeds."""

    title: str
    task_names: Sequence[str]
    is_peer: bool = False
    seeds: Sequence[int] = (0, 1, 2)
    has_quick_mode: bool = True
    locates_events: bool = True


SYSTEMS = {
    "default": System("keras-sed", _ALL_TASKS),
    "pretrained": System("keras-sed, `--pretrained`", ("scenes", "birds", "breath")),
    "negatives": System("keras-sed, then `--negative`", ["scenes"], has_quick_mode=False),
    "live": System("`live`", ["scenes"]),
    "adamd": System("`adamd`, 20 min", ["scenes"]),
    "glu_crnn": System("`glu_crnn`, 20 min", ["scenes"]),
    "das": System("DAS", _ALL_TASKS, is_peer=True),
    "das_long": System("DAS, 30 min", _ALL_TASKS, is_peer=True, seeds=[0]),
    "yamnet": System("YAMNet with a head", ["scenes"], is_peer=True),
    "birdnet": System(
        "BirdNET with a head", ["birds"], is_peer=True, seeds=[0], locates_events=False
    ),
    "dcase": System("DCASE 2023 baseline, reimplemented", ["scenes"], is_peer=True),
    # Their published outputs, which exist only for the test data.
    **{
        title.lower(): System(title, ["mouse"], is_peer=True, seeds=[0], has_quick_mode=False)
        for title in ("VocalMat", "DeepSqueak", "MUPET")
    },
}
