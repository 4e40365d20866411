"""Ordinary array functions whose results depend only on nearby inputs, each with that halo."""

import numpy as np


def haze(blue, green):
    """Arithmetic on two bands."""
    ratio = (green - blue) / (green + blue + 0.01)
    depth = 0.12 + 0.96 * green - 0.78 * np.abs(ratio)
    return (blue - 0.8) / np.maximum(1 - 0.6 * depth * depth, 0.1) + np.sqrt(green) * 0.8


def waves(height, speed):
    """Steps of a stencil."""
    before = height
    for _ in range(3):
        edged = np.pad(height, 1, mode="edge")
        around = edged[2:, 1:-1] + edged[:-2, 1:-1] + edged[1:-1, 2:] + edged[1:-1, :-2]
        before, height = height, 2 * height - before + 0.2 * speed * (around - 4 * height)
    return height


def corners(image):
    """Harris's response, from SciPy's filters."""
    from scipy import ndimage

    down, across = ndimage.sobel(image, 0), ndimage.sobel(image, 1)
    a, b, c = (ndimage.gaussian_filter(x, 1.0) for x in (down**2, down * across, across**2))
    return a * c - b * b - 0.05 * (a + c) ** 2


def ridges(image):
    """A function of scikit-image."""
    from skimage import filters

    return filters.scharr(filters.difference_of_gaussians(image, 0.7, 1.5))


def pores(volume):
    from scipy import ndimage

    smooth = ndimage.gaussian_filter(volume, 0.7)
    return np.where(smooth > 0.5, ndimage.laplace(smooth), 0) * volume


def envelope(signal):
    from scipy import ndimage

    phase, taper = np.arange(-16, 17) * 0.7, np.hanning(33)
    inphase, quadrature = (ndimage.correlate1d(signal, taper * f(phase)) for f in (np.cos, np.sin))
    return 10 * np.log10(inphase**2 + quadrature**2 + 1e-6)


def saturate(rgb):
    linear = (rgb.astype(np.float32) / 255) ** 2.2
    grey = 0.21 * linear[..., :1] + 0.72 * linear[..., 1:2] + 0.07 * linear[..., 2:]
    return (np.clip(grey + 1.4 * (linear - grey), 0, 1) ** (1 / 2.2) * 255).astype(np.uint8)


HALOS = {
    haze: 0,
    waves: 3,
    corners: (5, 5),
    ridges: (7, 7),
    pores: (4, 4, 4),
    envelope: 16,
    saturate: 0,
}
# The other functions take square images. Each input has as many elements as one of those.
KINDS = {pores: "volume", envelope: "signal", saturate: "colour"}
