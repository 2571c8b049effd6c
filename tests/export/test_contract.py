"""Every recipe gives the same events with Keras, TFLite and TF Serving."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.framework.op_def_registry import get as op_definition

import keras_sed
from keras_sed import Detector, recipes
from keras_sed.export.coral_rules import find_rule_violations
from keras_sed.export.tflite import MAX_LOSS, compute_agreement
from keras_sed.inference.windowing import create_multi_step

pytestmark = pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=[
                pytest.mark.xdist_group("glu_crnn" if name[:3] in ("glu", "ens") else name),
                *([] if name == "live" else [pytest.mark.slow]),
            ],
        )
        for name in (*recipes.names(), "ensemble")
    ],
)

# TF Serving links all of TensorFlow's own kernels, but has no Python, and may have no GPU or XLA.
UNSUPPORTED_OP_PREFIXES = ("PyFunc", "EagerPyFunc", "Cudnn", "Xla", "_", "IO>")


class FloatFileScorer:
    """`model_float.tflite`, run as docs/other-languages.md says."""

    batch_size = 1

    def __init__(self, path, features):
        name = "step" if features.causal else "score"
        self._run_signature = Interpreter(str(path)).get_signature_runner(name)
        self.run_steps = create_multi_step(self._run_step, features)

    def __call__(self, windows):
        return self._run_signature(samples=windows)["scores"]

    def _run_step(self, samples, state):
        for name in ("sums", "before", "memory"):
            shape = self._run_signature.get_input_details()[name]["shape"]
            state.setdefault(name, np.zeros(shape, np.float32))
        outputs = self._run_signature(samples=samples[None], **state)
        state |= {name: outputs[f"next_{name}"] for name in state}
        return outputs["scores"][0]


def get_spans(events):
    return [(event.label, event.onset, event.offset) for event in events]


def test_keras_tflite_and_the_saved_model_give_the_same_events(
    name, get_model, serve_model, concatenated_scenes
):
    keras_detector, int8_detector = (
        keras_sed.load(get_model(name)),
        keras_sed.load(get_model(name, "edge")),
    )
    served_detector = keras_sed.load(serve_model(get_model(name, "served")))
    features = keras_detector.description.front_end
    float_detector = Detector(
        keras_detector.description,
        {},
        FloatFileScorer(get_model(name, "edge") / "model_float.tflite", features),
    )
    expected_scores = keras_detector.scores(concatenated_scenes, 16_000)
    events = keras_detector.decode(expected_scores, "a")
    assert len(events) > 10

    for detector in (float_detector, served_detector):
        scores = detector.scores(concatenated_scenes, 16_000)
        np.testing.assert_allclose(scores, expected_scores, atol=1e-3)
        # Interpolated times are continuous in the scores. The tolerance is a twentieth of a hop.
        assert get_spans(detector.decode(scores)) == [
            pytest.approx(span, abs=detector.hop_seconds / 20) for span in get_spans(events)
        ]
    short_samples = concatenated_scenes[:20_001]
    np.testing.assert_allclose(
        *(
            detector.tag_scores(short_samples, 16_000)
            for detector in (served_detector, keras_detector)
        ),
        atol=1e-3,
    )

    scores = int8_detector.scores(concatenated_scenes, 16_000)
    assert 100 * (1 - compute_agreement(scores[None], expected_scores[None])) < MAX_LOSS
    report = keras_sed.evaluate(
        *map(keras_sed.EventTable, (events, int8_detector.decode(scores, "a")))
    )
    assert report.event.micro.f1 > 0.9


def test_encoder_is_compatible_with_the_edge_tpu(name, get_model):
    assert find_rule_violations((get_model(name, "edge") / "encoder.tflite").read_bytes()) == []


def test_saved_model_has_builtin_ops_and_a_batch_axis_on_every_tensor(name, get_model):
    (graph,) = SavedModel.FromString(
        (get_model(name, "served") / "1" / "saved_model.pb").read_bytes()
    ).meta_graphs
    functions = graph.graph_def.library.function
    nodes = [*graph.graph_def.node, *(node for function in functions for node in function.node_def)]
    ops = {node.op for node in nodes}
    assert {"Conv2D", "RFFT"} <= ops
    assert not [op for op in ops if op.startswith(UNSUPPORTED_OP_PREFIXES) or not op_definition(op)]
    assert not any(proto.attr["_XlaMustCompile"].b for proto in (*nodes, *functions))
    assert not any(node.device for node in nodes if "CPU" not in node.device)
    for key, signature in graph.signature_def.items():
        if key != "__saved_model_init_op":
            tensors = [*signature.inputs.values(), *signature.outputs.values()]
            assert {tensor.tensor_shape.dim[0].size for tensor in tensors} == {-1}
