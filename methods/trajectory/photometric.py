"""Photometric transforms, which change pixel values but not positions: blur, noise and lighting.

A transform has eight parameters, all zero at source 1: the blur, the noise variance, the log gains
of red, green and blue, and their offsets. Greyscale images use the parameters of red.

Shapes: images are (N, C, H, W), and their spectra (N, C, H, W // 2 + 1).
"""

import math

import torch
from torch import Tensor

BLUR_CANDIDATES = torch.linspace(-2, 2, 129) * torch.linspace(-2, 2, 129).abs()


def compute_squared_frequencies(x: Tensor) -> Tensor:
    """Return the squared frequency of each coefficient of rfft2(x), in cycles per image height."""
    height, width = x.shape[2:]
    vertical = torch.fft.fftfreq(height, device=x.device)
    horizontal = torch.fft.rfftfreq(width, device=x.device)
    return height**2 * (vertical[:, None].square() + horizontal.square())


def compute_gain_and_offset(parameters: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gain and the offset, each (N, C, 1, 1), of images `x` under parameters (N, 8)."""
    colour_indices = torch.arange(x.shape[1], device=x.device) % 3
    gain = parameters[:, 2 + colour_indices, None, None].exp()
    offset = parameters[:, 5 + colour_indices, None, None]
    return gain, offset


def compute_frequency_response(blur: Tensor, x: Tensor) -> Tensor:
    """Return the factor by which each Gaussian blur (N,) scales each coefficient of rfft2(x).

    A negative blur sharpens, by a factor of at most about 2.
    """
    return (-0.1 * blur.view(-1, 1, 1, 1) * compute_squared_frequencies(x)).clamp(max=0.7).exp()


def blur_images(x: Tensor, blur: Tensor) -> Tensor:
    """Apply a Gaussian blur to images `x`. `blur` has one value, or one for each image."""
    return torch.fft.irfft2(torch.fft.rfft2(x) * compute_frequency_response(blur, x), x.shape[2:])


def estimate_parameters(x: Tensor, source_x: Tensor) -> Tensor:
    """Return the parameters (8,) of the transform to `x` from S1's already warped `source_x`.

    A parameter is zero unless its statistic differs between the two by more than its standard
    deviation over `source_x`.
    """
    squared_frequencies = compute_squared_frequencies(x)
    is_high_frequency = squared_frequencies > (x.shape[2] / 3) ** 2
    colour_indices = torch.arange(3) % x.shape[1]

    def compute_mean_frequency(power: Tensor) -> Tensor:
        """Return the centroid of a power spectrum.   (..., H, W // 2 + 1) -> (...)"""
        return (power * squared_frequencies.sqrt()).sum((-2, -1)) / power.sum((-2, -1))

    def compute_statistics(images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean power spectrum, and each image's statistic for each parameter (N, 8)."""
        spectra = torch.fft.rfft2(images, norm="ortho")
        power = (spectra.abs().square() * (squared_frequencies > 0) + 1e-9).mean(1)
        high_frequency_power = (power * is_high_frequency).sum((1, 2)) / power.sum((1, 2))
        spectral = torch.stack([compute_mean_frequency(power), high_frequency_power], 1)
        variances = (images.var((2, 3)) + 1e-9)[:, colour_indices]
        means = images.mean((2, 3))[:, colour_indices]
        return power.mean(0), torch.cat([torch.cat([spectral, variances], 1).log(), means], 1)

    def compute_mean_variance(images: Tensor) -> Tensor:
        return images.var((2, 3)).mean(0)[colour_indices] + 1e-9

    power, statistics = compute_statistics(x)
    source_power, source_statistics = compute_statistics(source_x)
    difference = statistics.mean(0) - source_statistics.mean(0)
    threshold = (1 + 2 / math.sqrt(len(x))) * source_statistics.std(0) + 1e-3
    is_significant = difference.abs() > threshold

    # Noise is measured at the highest frequencies, where resampling has removed much of its power.
    expected_power = source_power[is_high_frequency].mean() * (power.max() / source_power.max())
    noise_floor = power[is_high_frequency].mean() - expected_power
    is_noisy = is_significant[1] & (noise_floor > power.mean() / 20)
    noise_variance = 2 * noise_floor * is_noisy

    # Noise masks blur, so no blur is estimated for noisy images.
    responses = compute_frequency_response(BLUR_CANDIDATES, x)[:, 0]
    candidate_frequencies = compute_mean_frequency(source_power * responses.square())
    blur = BLUR_CANDIDATES[(candidate_frequencies - compute_mean_frequency(power)).abs().argmin()]
    blur = blur * (is_significant[0] & (blur * difference[0] < 0) & ~is_noisy)

    # Noise adds to the variance, and would otherwise be mistaken for contrast.
    variance = compute_mean_variance(x)
    signal_variance = (variance - noise_variance).maximum(variance / 10)
    source_variance = compute_mean_variance(blur_images(source_x, blur))
    log_gain = (signal_variance / source_variance).log().clamp(-8, 8) / 2
    log_gain = log_gain * (is_significant[2:5] | is_noisy)

    source_mean = source_statistics.mean(0)[5:]
    offset = difference[5:] * is_significant[5:] + (1 - log_gain.exp()) * source_mean
    return torch.cat([blur[None], noise_variance[None], log_gain, offset])
