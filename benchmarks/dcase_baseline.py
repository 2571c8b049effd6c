"""The DCASE 2023 task 4 baseline, reimplemented in PyTorch from its published topology."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import librosa
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_glu_crnn import GLUBlock
from keras_sed import recipes
from keras_sed.data.clips import ClipSampler
from keras_sed.data.corpus import Corpus
from keras_sed.recipes import Recipe
from keras_sed.types import FloatArray

SAMPLE_RATE = 16_000
FFT_SAMPLES = 2048
HOP_SAMPLES = 256
MEL_BANDS = 128
STRIDE_FRAMES = 4
BATCH_SIZE = 8
LEARNING_RATE = 0.002
TAG_LOSS_WEIGHT = 0.02


class DcaseNetwork(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        channel_pairs = pairwise((1, 16, 32, 64, 128, 128, 128, 128))
        blocks = (
            GLUBlock(in_channels, out_channels, pool_size=(2 if index < 2 else 1, 2))
            for index, (in_channels, out_channels) in enumerate(channel_pairs)
        )
        self.blocks = nn.Sequential(*blocks)
        self.gru = nn.GRU(128, 128, 2, batch_first=True, bidirectional=True)
        self.output, self.attention = nn.Linear(256, class_count), nn.Linear(256, class_count)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, mel_power: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits `(batch, frames, classes)` and tag probabilities `(batch, classes)`."""
        log_mels = mel_power.clamp(min=1e-10).log()
        minimum, maximum = log_mels.amin((1, 2), keepdim=True), log_mels.amax((1, 2), keepdim=True)
        normalized = 2 * (log_mels - minimum) / (maximum - minimum + 1e-8) - 1
        feature_maps = self.blocks(normalized[..., None].permute(0, 3, 1, 2))
        states, _ = self.gru(feature_maps[..., 0].transpose(1, 2))
        logits = self.output(states)
        tags = (logits.sigmoid() * self.attention(states).softmax(1)).sum(1)
        return logits.repeat_interleave(STRIDE_FRAMES, 1), tags.clamp(max=1)


class DcaseBaseline:
    """`DcaseNetwork` with a librosa front end and a training loop."""

    hop_seconds = HOP_SAMPLES / SAMPLE_RATE

    def __init__(self, class_count: int) -> None:
        self.network = DcaseNetwork(class_count).eval()
        self.filterbank = librosa.filters.mel(sr=SAMPLE_RATE, n_fft=FFT_SAMPLES, n_mels=MEL_BANDS)

    def fit(self, corpus: Corpus, recipe: Recipe, deadline: float, seed: int) -> int:
        """Train with `recipe`'s mixer until the monotonic `deadline`; return the step count."""
        feature_settings = {
            "style": "standard",
            "frame_seconds": FFT_SAMPLES / SAMPLE_RATE,
            "fft_samples": FFT_SAMPLES,
            "hop_seconds": self.hop_seconds,
            "mels": MEL_BANDS,
            "clip_frames": 624,
        }
        sampler = ClipSampler(corpus, recipes.load(recipe, feature_settings), training=True)
        rng, schedule = np.random.default_rng(seed), recipe.training

        def create_batch() -> list[Tensor]:
            clips = [
                sampler.get_example(index, int(rng.integers(2**62))) for index in range(BATCH_SIZE)
            ]
            examples = [
                (clip.signal, clip.targets.strong, clip.targets.mask, clip.targets.weak)
                for clip in clips
            ]
            return [torch.from_numpy(np.stack(arrays)) for arrays in zip(*examples, strict=True)]

        optimizer = torch.optim.Adam(self.network.parameters())
        start_time, step_count = time.monotonic(), 0
        self.network.train()
        with ThreadPoolExecutor(1) as pool:
            next_batch = pool.submit(create_batch)
            while (progress := (time.monotonic() - start_time) / (deadline - start_time)) < 1:
                mel_power, strong, mask, weak = next_batch.result()
                next_batch = pool.submit(create_batch)
                warm_up_factor = max(progress / schedule.warm_up_share, 0.05)
                decay_factor = (1 - progress) / schedule.decay_share
                learning_rate = LEARNING_RATE * min(warm_up_factor, decay_factor, 1)
                optimizer.param_groups[0]["lr"] = learning_rate
                logits, tags = self.network(mel_power)
                frame_loss = functional.binary_cross_entropy_with_logits(logits, strong, mask)
                tag_loss = functional.binary_cross_entropy(tags, weak)
                optimizer.zero_grad()
                (frame_loss + TAG_LOSS_WEIGHT * tag_loss).backward()
                optimizer.step()
                step_count += 1
        self.network.eval()
        return step_count

    @torch.inference_mode()
    def compute_scores(self, samples: FloatArray) -> FloatArray:
        """Return probabilities `(frames, classes)` for mono `samples` at `SAMPLE_RATE`."""
        padded = np.pad(samples, (FFT_SAMPLES - HOP_SAMPLES) // 2)
        spectrum = librosa.stft(padded, n_fft=FFT_SAMPLES, hop_length=HOP_SAMPLES, center=False)
        mel_power = torch.from_numpy((self.filterbank @ np.abs(spectrum) ** 2).T)
        logits, _ = self.network(mel_power[None])
        return logits[0].sigmoid().numpy()
