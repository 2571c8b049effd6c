"""Resolution of the class names that users type, for `classes` and per-class thresholds."""

import csv
import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from keras_sed.errors import InputError, format_list
from keras_sed.inference.saving import DetectorConfig
from keras_sed.labels.names import normalize_name

# One threshold for every class, or thresholds by class name.
Threshold: TypeAlias = float | Mapping[str, float]
# The key of a `Threshold` mapping that applies to every class that the mapping does not name.
OTHER_CLASSES = "*"

_BIRDNET_NAME = re.compile(r"([^_]+)_([^_]+)")
_MAX_SUGGESTIONS, _MAX_LISTED_CLASSES = 6, 20


class ClassIndex:
    """Looks up `classes` by name, ignoring letter case and the spaces around commas.

    With `has_aliases`, each half of BirdNET's `Scientific name_Common name` is a name too.

    >>> index = ClassIndex(["Dog", "Baby cry, infant cry", "Pica pica_Magpie"], has_aliases=True)
    >>> index.resolve_classes(["magpie,baby cry,infant cry"])
    ('Baby cry, infant cry', 'Pica pica_Magpie')
    """

    def __init__(self, classes: Iterable[str], *, has_aliases: bool = False) -> None:
        self._classes = tuple(dict.fromkeys(classes))
        classes_by_key, classes_by_alias = defaultdict(list), defaultdict(list)
        for label in self._classes:
            classes_by_key[_compute_key(label)].append(label)
            if has_aliases and (match := _BIRDNET_NAME.fullmatch(label)):
                for alias in set(map(_compute_key, match.groups())):
                    classes_by_alias[alias].append(label)
        self._classes_by_key = dict(classes_by_alias | classes_by_key)
        self._max_part_count = 1 + max((key.count(",") for key in classes_by_key), default=0)

    def find_classes(self, name: str) -> list[str]:
        """Return the classes that are called `name`: usually one, or none."""
        return self._classes_by_key.get(_compute_key(name), [])

    def resolve_classes(self, names: str | Sequence[str]) -> tuple[str, ...]:
        """Return the classes that `names` lists, in index order. An entry may be `A,B`."""
        labels: set[str] = set()
        for entry in [names] if isinstance(names, str) else names:
            for name in self._split_names(entry):
                labels.update(self._require_classes(name, "classes"))
        if not labels:
            raise InputError(f"classes (--classes) must name at least one class; got {names!r}")
        return tuple(label for label in self._classes if label in labels)

    def resolve_thresholds(self, threshold: Threshold) -> dict[str, float]:
        """Return the threshold of each class that `threshold` applies to."""
        check_threshold(threshold)
        if not isinstance(threshold, Mapping):
            return dict.fromkeys(self._classes, threshold)
        thresholds = {}
        if OTHER_CLASSES in threshold:
            thresholds = dict.fromkeys(self._classes, threshold[OTHER_CLASSES])
        for name, value in threshold.items():
            if name != OTHER_CLASSES:
                thresholds |= dict.fromkeys(self._require_classes(name, "threshold"), value)
        return thresholds

    def join_names(self, parts: Sequence[str]) -> list[str]:
        """Join the consecutive `parts` that are one class name with commas, and keep the others."""
        names = []
        while parts:
            counts = range(min(len(parts), self._max_part_count), 1, -1)
            count = next((n for n in counts if self.find_classes(",".join(parts[:n]))), 1)
            names.append(",".join(parts[:count]))
            parts = parts[count:]
        return names

    def _split_names(self, entry: str) -> list[str]:
        """Split `entry` at the commas that are neither quoted nor part of a class name."""
        if self.find_classes(entry):
            return [entry]
        rows = csv.reader(entry.splitlines(), skipinitialspace=True)
        return self.join_names([part for row in rows for part in row if part.strip()])

    def _require_classes(self, name: str, parameter: str) -> list[str]:
        if labels := self.find_classes(name):
            return labels
        message = f"{parameter} (--{parameter}) has the unknown class {name.strip()!r}."
        if len(self._classes) <= _MAX_LISTED_CLASSES:
            raise InputError(f"{message} The classes are:{format_list(self._classes)}")
        message += f" --list-classes prints all {len(self._classes)} classes of a model"
        if suggestions := self._suggest_classes(name):
            message += f". The closest are:{format_list(suggestions)}"
        raise InputError(message)

    def _suggest_classes(self, name: str) -> list[str]:
        """Return the classes with a word that starts with `name`, then those spelled like it."""
        key = _compute_key(name.replace("_", " "))
        pattern = re.compile(rf"\b{re.escape(key)}")
        keys = sorted(filter(pattern.search, self._classes_by_key), key=len)
        # "babby cry" is close to one synonym of "Baby cry, infant cry", but not to all of it.
        key_by_synonym = {part: key for key in self._classes_by_key for part in key.split(",")}
        synonyms = difflib.get_close_matches(key, key_by_synonym, _MAX_SUGGESTIONS, cutoff=0.65)
        keys += [key_by_synonym[synonym] for synonym in synonyms]
        labels = dict.fromkeys(label for key in keys for label in self._classes_by_key[key])
        return list(labels)[:_MAX_SUGGESTIONS]


def index_classes(description: DetectorConfig, classes: Iterable[str]) -> ClassIndex:
    """Index `classes` of a model. Only a pretrained classifier's names have aliases."""
    return ClassIndex(classes, has_aliases=description.runtime == "pretrained")


def check_threshold(threshold: Threshold) -> None:
    """Raise `InputError` unless every value of `threshold` is from 0 to 1."""
    values = threshold if isinstance(threshold, Mapping) else {OTHER_CLASSES: threshold}
    for name, value in values.items():
        if not 0 <= value <= 1:
            suffix = "" if name == OTHER_CLASSES else f" for {name!r}"
            raise InputError(f"threshold must be 0 to 1; got {value}{suffix}")


def _compute_key(name: str) -> str:
    return ",".join(map(normalize_name, name.replace("\u2019", "'").split(",")))
