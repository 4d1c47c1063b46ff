"""Sound clips as log-mel pictures of one size and loudness, so that neither length nor level gives a set away."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.data.numpy_files import read_arrays
from oodscope.errors import OodscopeError
from oodscope.studies.shelf import Shelf

RATE, WINDOW, HOP = 8000, 200, 80  # 25 ms frames, every 10 ms
BANDS, FRAMES = 26, 32
NOISE_VOLUME = 0.3


def read_clips(shelf: Shelf, name: str, substitute: str = "") -> tuple[list[Tensor], Tensor]:
    """The clips and class numbers of `<name>.npz`."""
    path = shelf.file(f"{name}.npz")
    arrays = read_arrays(path)
    if not {"samples", "offsets", "labels", "rate"} <= set(arrays) or arrays["rate"] != RATE:
        raise OodscopeError(f"{path} needs the arrays `samples`, `offsets` and `labels`, and a `rate` of {RATE}.")
    samples = torch.from_numpy(arrays["samples"].astype(np.float32))
    shelf.used[name] = path.name, substitute, len(arrays["labels"])
    return [samples[start:end] for start, end in pairwise(arrays["offsets"])], torch.from_numpy(arrays["labels"])


def log_mel(clips: Sequence[Tensor]) -> Tensor:
    """N×1×bands×frames; each clip's frames are stretched to the same number."""
    filters, window, pictures = _mel_filters(), torch.hann_window(WINDOW), []
    for clip in clips:
        spectrum = torch.stft(_levelled(clip), WINDOW, HOP, window=window, pad_mode="constant", return_complex=True)
        bands = (filters @ spectrum.abs().square() + 1e-3).log()
        pictures.append(nn.functional.interpolate(bands[None], FRAMES, mode="linear"))
    return torch.stack(pictures)


def mixed(clips: Sequence[Tensor], noises: Sequence[Tensor], voices: int = 1) -> list[Tensor]:
    """Each clip with the sum of as many random noises as `voices`, at 30% of its own volume."""
    random = np.random.default_rng(0)

    def noise(length: int) -> Tensor:
        drawn = _levelled(noises[int(random.integers(len(noises)))])
        return drawn[(torch.arange(length) + int(random.integers(len(drawn)))) % len(drawn)]

    return [
        _levelled(clip) + NOISE_VOLUME * _levelled(torch.stack([noise(len(clip)) for _ in range(voices)]).sum(dim=0))
        for clip in clips
    ]


def _levelled(clip: Tensor) -> Tensor:
    centred = clip - clip.mean()
    return centred / centred.square().mean().sqrt().clamp_min(1e-6)


def _mel_filters() -> Tensor:
    """Triangles, evenly spaced in mels, over the spectrum's bins."""
    mels = (torch.linspace(0, RATE / 2, WINDOW // 2 + 1) / 700).log1p()
    places = mels / mels[-1] * (BANDS + 1)
    return (1 - (places - torch.arange(1, BANDS + 1)[:, None]).abs()).clamp_min(0)
