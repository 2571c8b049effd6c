"""Train the default recipe in rounds, with whichever version of keras-sed is on the path.

    python benchmarks/throughput_worker.py DATA_DIRECTORY

For each line on standard input, it trains for one round. It then prints the clips per second, and
the seconds of audio in a clip. It uses only the interface that every version has.
"""

import sys
import time

import keras_sed

_ROUND_SECONDS = 2.0


def main(data_directory: str) -> None:
    train = keras_sed.train  # This imports TensorFlow with oneDNN, as the command does.
    import keras

    recipe = keras_sed.data.load(data_directory).recipe
    clip_seconds = recipe.features.clip_samples / recipe.features.sample_rate

    class RoundTimer(keras.callbacks.Callback):
        def on_train_begin(self, logs: object = None) -> None:
            self.start_round()

        def on_train_batch_end(self, batch: int, logs: object = None) -> None:
            if (seconds := time.perf_counter() - self.start_time) >= _ROUND_SECONDS:
                step_count = int(self.model.optimizer.iterations) - self.start_step
                print(step_count * recipe.training.batch_size / seconds, clip_seconds, flush=True)
                self.start_round()

        def start_round(self) -> None:
            if not sys.stdin.readline():
                sys.exit()
            self.start_step = int(self.model.optimizer.iterations)
            self.start_time = time.perf_counter()

    train(data_directory, callbacks=[RoundTimer()], verbose=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
