"""Backends: the runtimes that compute frame scores from a window of audio.

A backend is a class that implements `keras_sed.inference.windowing.Scorer`. Audio reading,
windowing, decoding and batch inference are shared, and use only that protocol.

| `runtime` in `detector.json` | Module    | Scorer          | Runs on                         |
|------------------------------|-----------|-----------------|---------------------------------|
| `keras`                      | `keras`   | `KerasScorer`   | TensorFlow                      |
| `tflite`                     | `tflite`  | `TFLiteScorer`  | LiteRT or tflite-runtime        |
| `coral`                      | `tflite`  | `TFLiteScorer`  | The same, and an Edge TPU       |
| `serving`                    | `serving` | `ServingScorer` | A server (`rest`), or this      |
|                              |           |                 | process (`saved_model`)         |

The runtime `pretrained` (`pretrained.PretrainedScorer`) runs a classifier such as YAMNet. It is
created from a `.tflite` file, and has no model directory.

To add a backend:

1. Add a module here whose scorer class is constructed from the model's `Features` and `ModelFiles`.
2. Add its name to `keras_sed.inference.saving.Runtime`. mypy then reports each `match` statement
   that lacks a case for it.
3. Add a case to `_create_scorer` in `keras_sed.inference.loading`. Import the module inside that
   case, so that only the models that need its library depend on it.
4. Add an exporter to `keras_sed.export` that writes its files with `saving.write_model`, together
   with the self-test from `saving.record_self_test`. `keras_sed.load` runs that test.

If its weights are not in `.keras` or `.tflite` files, add their suffix to `_WEIGHT_SUFFIXES` in
`keras_sed.inference.score_files`, so that saved scores identify the network by its weights.
"""
