"""Resolution of the user-defined classes that a Keras config names.

A config holds only names. They are looked up among the classes that this process has already
defined, so loading a model imports no module and executes no stored code.
"""

import inspect
import json
import pickle
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import Any

import cloudpickle
import keras
from keras.src.saving.serialization_lib import DeferredBuildScope

from keras_sed.errors import InputError

# Keras resolves the classes of these packages itself.
_KERAS_PACKAGES = ("keras", "keras_hub", "keras_cv", "keras_nlp")
_BASE_CLASSES = (
    keras.Operation,
    keras.initializers.Initializer,
    keras.regularizers.Regularizer,
    keras.constraints.Constraint,
)
_IMPORT_REMEDY = (
    "Import or define it before you load the model. On the command line, use "
    "`keras-sed --import FILE.py COMMAND`"
)


def is_user_defined(obj: Any) -> bool:
    """Return whether the class or function `obj` is from neither Keras nor keras-sed."""
    return obj.__module__.partition(".")[0] not in (*_KERAS_PACKAGES, "keras_sed")


@keras.saving.register_keras_serializable("keras_sed")
class ModelAttributes:
    """Serializes a subclassed model without `get_config` by the attributes that `__init__` sets.

    Keras 3.16 records the constructor arguments of a layer, but not those of a model.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def get_config(self) -> dict[str, Any]:
        cls = type(self._model)
        constructors = (vars(base).get("__init__") for base in filter(is_user_defined, cls.__mro__))
        codes = [function.__code__ for function in constructors if inspect.isfunction(function)]
        names = {name for code in codes for name in code.co_names} - vars(keras.Model()).keys()
        attributes = {name: value for name, value in vars(self._model).items() if name in names}
        model_class = {
            "module": cls.__module__,
            "class_name": cls.__name__,
            "registered_name": keras.saving.get_registered_name(cls),
            "config": {},
        }
        attributes = _mark_models(attributes)
        return {"class": model_class, "name": self._model.name, "attributes": attributes}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Model:
        (model_class,) = find_custom_objects(config["class"]).values()
        model = model_class.__new__(model_class)
        keras.Model.__init__(model, name=config["name"])
        for name, value in keras.saving.deserialize_keras_object(config["attributes"]).items():
            setattr(model, name, value)
        return model


def serialize_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return constructor `arguments`, which may hold Keras models, as JSON values."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
        config = json.loads(
            json.dumps(keras.saving.serialize_keras_object(_mark_models(arguments)))
        )
    custom_objects = find_custom_objects(config)
    for node in _iterate_objects(config):
        node.pop("compile_config", None)  # Only the outermost model's loss and optimizer are used.
        if node["class_name"] == "InputLayer" and "float16" in str(node["config"].get("dtype")):
            # In mixed precision, `Sequential` adds such an input, which a float32 copy would keep.
            node["config"]["dtype"] = "float32"
        cls = custom_objects.get(node.get("registered_name", ""))
        if cls is not None and issubclass(cls, keras.Layer):
            _remove_unaccepted_arguments(node["config"], cls)
    return config


def deserialize_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """Invert `serialize_arguments`. The models among the arguments are built."""
    # Keras 3.16 builds nested models only after the outermost one's constructor has returned.
    outer_scope = DeferredBuildScope.get_state()
    DeferredBuildScope.set_state(None)
    try:
        with warnings.catch_warnings():
            # A custom layer without `build` creates its weights when the constructor calls it.
            warnings.filterwarnings("ignore", r"`build\(\)` was called on layer")
            return keras.saving.deserialize_keras_object(config, find_custom_objects(config))
    finally:
        DeferredBuildScope.set_state(outer_scope)


def find_custom_objects(config: Any) -> dict[str, Any]:
    """Return the user-defined classes and functions in `config`, by their registered name.

    Raises:
        InputError: If one is not defined in this process, or `config` contains bytecode.
    """
    objects_by_name = {}
    for node in _iterate_objects(config):
        class_name, module = node["class_name"], node.get("module", "keras") or "__main__"
        if class_name == "__lambda__":
            raise InputError(
                "the model contains a Python lambda, which Keras saves as bytecode, and keras-sed "
                "never loads stored code. Replace it by keras.ops calls or a keras.Layer subclass"
            )
        if class_name.startswith("__") or module.partition(".")[0] in _KERAS_PACKAGES:
            continue
        if class_name == "function":
            name = node["config"]
            obj = keras.saving.get_registered_object(name)
            if obj is None:
                raise InputError(
                    f"the model's function {name} is not registered. Decorate it with "
                    f"@keras.saving.register_keras_serializable(). {_IMPORT_REMEDY}"
                )
        else:
            name = node.get("registered_name") or class_name
            obj = keras.saving.get_registered_object(name) or _find_class(class_name, module)
            if obj is None:
                raise InputError(
                    f"the model's class {class_name} is not a part of keras-sed: it was defined in "
                    f"the module {module}. {_IMPORT_REMEDY}"
                )
        if is_user_defined(obj):
            objects_by_name[name] = obj
    return objects_by_name


def pickle_objects(objects_by_name: dict[str, Any]) -> bytes:
    """Serialize classes and functions for a child process. The result is never stored in a model.

    Those of a notebook, a script or another module that is not on `sys.path` are copied by value.
    """
    module_names = {obj.__module__ for obj in objects_by_name.values()} & sys.modules.keys()
    modules = [
        sys.modules[name]
        for name in module_names
        if PathFinder.find_spec(name.partition(".")[0]) is None
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return pickle.dumps((sys.path, cloudpickle.dumps(objects_by_name)))
    except Exception as error:  # A class may refer to any global, such as a dataset.
        raise InputError(
            f"{', '.join(objects_by_name)} cannot be sent to a child process, because of a global "
            f"variable that it uses ({error}). Pass that value to the constructor instead"
        ) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def register_pickled_objects(content: bytes) -> None:
    """Register with Keras the objects that the parent process passed to `pickle_objects`."""
    module_directories, pickled_objects = pickle.loads(content)
    sys.path += [directory for directory in module_directories if directory not in sys.path]
    keras.saving.get_custom_objects().update(pickle.loads(pickled_objects))


def _mark_models(value: Any) -> Any:
    """Replace the models in `value` that have arguments but no `get_config` by their attributes."""
    if isinstance(value, dict):
        return {key: _mark_models(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_mark_models(item) for item in value]
    if isinstance(value, keras.Model) and type(value).get_config is keras.Model.get_config:
        parameters = inspect.signature(value.__init__).parameters.values()
        if any(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            return ModelAttributes(value)
    return value


def _iterate_objects(config: Any) -> Iterator[dict[str, Any]]:
    """Yield the dictionary of each serialized object in `config`, parents first."""
    if isinstance(config, dict):
        if isinstance(config.get("class_name"), str) and "config" in config:
            yield config
        config = list(config.values())
    if isinstance(config, list | tuple):
        for item in config:
            yield from _iterate_objects(item)


def _find_class(class_name: str, module: str) -> type | None:
    """Return the latest user-defined class named `class_name`, preferably one in `module`.

    Another module can match, because a class that was trained in a script has the module
    `__main__`, and has the script's name when it is imported.
    """
    classes: list[type] = list(_BASE_CLASSES)
    for cls in classes:
        classes += cls.__subclasses__()
    matches = [cls for cls in classes if cls.__name__ == class_name and is_user_defined(cls)]
    return max(reversed(matches), key=lambda cls: cls.__module__ == module, default=None)


def _remove_unaccepted_arguments(layer_config: dict[str, Any], cls: type) -> None:
    """Remove the keys that Keras 3.16 adds to every config, if `cls` does not accept them."""
    parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in {"name", "trainable", "dtype"} - parameters.keys():
            layer_config.pop(key, None)
