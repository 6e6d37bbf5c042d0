"""Rotary frequencies, rounded to float32 at the same steps as in transformers."""

import math

import numpy as np
from numpy.typing import NDArray

Frequencies = NDArray[np.float32]  # [head_dim / 2], radians per position


def plain_frequencies(theta: float, head_dim: int) -> Frequencies:
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    # The last bit of a float32 power depends on the processor; a double's, rounded, does not.
    powers = np.array([float(np.float32(theta)) ** float(exponent) for exponent in exponents], np.float32)
    return np.reciprocal(powers)


def llama3_frequencies(plain: Frequencies, factor: float, low: float, high: float, trained: int) -> Frequencies:
    """Slows waves that turn fewer than `low` times in `trained` positions, keeps those above `high`, blends between."""
    wavelengths = np.reciprocal(plain) * (2 * math.pi)
    kept = (np.reciprocal(wavelengths) * trained - low) / (high - low)
    blended = (1 - kept) * plain / factor + kept * plain
    scaled = np.select([wavelengths > trained / low, wavelengths < trained / high], [plain / factor, plain], blended)
    return scaled.astype(np.float32)
