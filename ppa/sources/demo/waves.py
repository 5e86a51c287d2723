"""Generating speech-like audio, and recordings of mains voltage and current."""

import io

import numpy as np

from ppa.errors import import_extra

_MAINS_RATE, _MAINS_S = 6400, 120


def speech(random: np.random.Generator, kind: str, rate: int, seconds: float) -> bytes:
    """A gliding voice with harmonics, cut into syllables, over a little noise."""
    time = np.arange(int(rate * seconds * random.uniform(0.4, 1.6))) / rate
    pitch = random.uniform(90, 220) * (1 + 0.15 * np.sin(time * random.uniform(2, 5)))
    phase = (2 * np.pi * pitch.cumsum() / rate % (2 * np.pi)).astype(np.float32)
    voice = sum(np.sin(n * phase) * random.uniform(0, 0.2 / n) for n in range(1, 12))
    wave = voice * np.sin(time * random.uniform(9, 14)) ** 2 + random.normal(0, 0.003, len(time))
    import_extra("soundfile", "audio").write(encoded := io.BytesIO(), wave, rate, format=kind)
    return encoded.getvalue()


def mains(random: np.random.Generator) -> bytes:
    """50 Hz, with appliances that switch on and off."""
    angle = 2 * np.pi * 50 * np.arange(_MAINS_RATE * _MAINS_S) / _MAINS_RATE
    load = np.repeat(random.uniform(0, 8, _MAINS_S // 4), 4 * _MAINS_RATE)
    waves = {
        "voltage": 325 * np.sin(angle),
        "current": load * (np.sin(angle - random.uniform(0, 0.6)) + 0.2 * np.sin(3 * angle)),
    }
    with import_extra("h5py", "hdf5").File(encoded := io.BytesIO(), "w") as file:
        for name, wave in waves.items():
            noisy = (wave + random.normal(0, 0.05, len(wave))).astype(np.float32)
            file.create_dataset(name, data=noisy, compression="gzip", shuffle=True)
    return encoded.getvalue()
