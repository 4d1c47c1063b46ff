"""Changes to sound clips: of style, which keep the class, and of order, which do not."""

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


SOUND_STYLES: dict[str, Callable[[Array, Generator], Array]] = {
    change.__name__: change for change in (speed, timbre, noise, loudness)
}
SOUND_OUTLIERS = ("backwards", "shuffle")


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
    """Each played backwards, or cut into pieces that are shuffled. One of the two may be excluded."""
    made, backwards = [], 0 if "backwards" in exclude else 1 if "shuffle" in exclude else 0.5
    for samples, rate in clips:
        pieces = np.array_split(samples, 5)
        shuffled = np.concatenate([pieces[index] for index in random.permutation(5)])
        made.append(Clip(samples[::-1].copy() if random.random() < backwards else shuffled, rate))
    return made
