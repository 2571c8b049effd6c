"""Train for two steps, and print the seconds of each stage of `train` as a JSON list.

    python -P benchmarks/stages.py DATA_DIRECTORY OUTPUT_DIRECTORY SETTINGS_JSON

The stages are imports and data loading, the first step, and validation with calibration.
"""

import json
import sys
import time


def main(data_directory: str, output_directory: str, settings_json: str) -> None:
    start_time = time.perf_counter()
    import keras_sed

    train = keras_sed.train  # This imports TensorFlow with oneDNN, as the command does.
    import keras

    class StepTimer(keras.callbacks.Callback):
        """Records when training begins and each step ends, and stops after the second step."""

        def on_train_begin(self, logs: object = None) -> None:
            self.begin_time = time.perf_counter()
            self.step_end_times: list[float] = []

        def on_train_batch_end(self, batch: int, logs: object = None) -> None:
            self.step_end_times.append(time.perf_counter())
            if batch > 0:
                self.model.stop_training = True

    timer = StepTimer()
    options = {"epochs": 1, "overwrite": True, "verbose": False, **json.loads(settings_json)}
    train(data_directory, out=output_directory, callbacks=[timer], **options)
    first_step_end_time, second_step_end_time = timer.step_end_times
    durations = [
        timer.begin_time - start_time,
        first_step_end_time - timer.begin_time,
        time.perf_counter() - second_step_end_time,
    ]
    print(json.dumps(durations))


if __name__ == "__main__":
    main(*sys.argv[1:])
