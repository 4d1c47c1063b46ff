"""Sound files and arrays as mono clips."""

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from oodscope.arrays import Array, as_array
from oodscope.data.items import Clip

SUFFIXES = {".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav"}
SUFFIXES |= {".aac", ".m4a", ".wma"}  # libsndfile cannot decode these, but they still get their rows
MOST_SECONDS = 30


def decode(file: BinaryIO) -> Clip:
    import soundfile

    try:
        with soundfile.SoundFile(file) as sound:
            samples = sound.read(MOST_SECONDS * sound.samplerate, dtype="float32", always_2d=True)
            return clip(samples, sound.samplerate)
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from error


def from_mapping(sound: Mapping[str, Any]) -> Clip:
    """As Hugging Face gives audio: `array` and `sampling_rate`."""
    return clip(as_array(sound["array"]), int(sound["sampling_rate"]))


def clip(samples: Array, rate: int) -> Clip:
    """From samples, or samples × channels."""
    scale = np.iinfo(samples.dtype).max + 1 if samples.dtype.kind == "i" else 1
    mono = samples[: MOST_SECONDS * rate].astype(np.float32) / scale
    mono = mono.mean(axis=1) if mono.ndim == 2 else mono
    if not len(mono) or not np.isfinite(mono).all():
        raise ValueError("it is empty, or holds NaN or infinity")
    return Clip(mono, rate)
