"""Changes to sound clips: of style, which keep the class, and of content, which do not."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.random import Generator

from oodscope.arrays import Array
from oodscope.data.items import Clip


def speed(samples: Array, random: Generator) -> Array:
    """Faster and higher, or slower and lower, as another voice is."""
    places = np.arange(0, len(samples), np.exp(random.uniform(-0.2, 0.2)))
    changed: Array = np.interp(places, np.arange(len(samples)), samples)
    return changed


def timbre(samples: Array, random: Generator) -> Array:
    """Bands made louder and softer, as by another microphone or room."""
    spectrum = np.fft.rfft(samples)
    gains = np.interp(np.linspace(0, 1, len(spectrum)) ** 0.5, np.linspace(0, 1, 8), random.uniform(-1.2, 1.2, 8))
    return np.fft.irfft(spectrum * np.exp(gains), len(samples))


def noise(samples: Array, random: Generator) -> Array:
    """A hiss 15 to 40 dB below the sound."""
    noisy: Array = samples + random.normal(size=len(samples)) * samples.std() * 10 ** random.uniform(-2, -0.75)
    return noisy


def loudness(samples: Array, random: Generator) -> Array:
    return samples * float(np.exp(random.uniform(-2, 1.5)))


def backwards(samples: Array, random: Generator) -> Array:
    return samples[::-1].copy()


def shuffle(samples: Array, random: Generator) -> Array:
    """Cut into five pieces, which change places."""
    pieces = np.array_split(samples, 5)
    return np.concatenate([pieces[index] for index in random.permutation(5)])


def static(samples: Array, random: Generator) -> Array:
    """Nothing but noise of a random timbre, as loud as the sound."""
    hiss = timbre(random.normal(size=len(samples)), random)
    loudest = np.abs(samples).max()
    scaled: Array = hiss * samples.std() / np.sqrt(np.square(hiss).mean())
    return scaled.clip(-loudest, loudest).astype(samples.dtype)


SOUND_STYLES: dict[str, Callable[[Array, Generator], Array]] = {
    change.__name__: change for change in (speed, timbre, noise, loudness)
}
SOUND_OUTLIERS: dict[str, Callable[[Array, Generator], Array]] = {
    change.__name__: change for change in (backwards, shuffle, static)
}


def restyle_sounds(clips: Sequence[Clip], random: Generator, exclude: Collection[str] = ()) -> list[Clip]:
    """Each under a random few of the `SOUND_STYLES` that are not excluded."""
    changed = []
    for samples, rate in clips:
        loudest = np.abs(samples).max(initial=1)
        for name, change in SOUND_STYLES.items():
            if name not in exclude and random.random() < 0.6 and len(samples):
                samples = change(samples, random)
        changed.append(Clip(samples.clip(-loudest, loudest).astype(np.float32), rate))
    return changed


def sound_outliers(clips: Sequence[Clip], random: Generator, exclude: Collection[str] = ()) -> list[Clip]:
    """Each changed by one of the `SOUND_OUTLIERS` that are not excluded."""
    kinds = [change for name, change in SOUND_OUTLIERS.items() if name not in exclude]
    return [
        Clip(kinds[random.integers(len(kinds))](samples, random) if len(samples) else samples, rate)
        for samples, rate in clips
    ]
