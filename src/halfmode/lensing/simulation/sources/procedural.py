"""Procedural source galaxies, imaged as by HST ACS and more varied than real ones. Lengths are in pixels.

A network trained on a narrow family of sources is overconfident on real galaxies. Every component here therefore has a
wide parameter range, and real stamps can be blended in.
"""

import numpy as np
from scipy import fft

from halfmode.imaging.noise import convert_magnitude_to_electron_rate
from halfmode.imaging.psf import convolve_with_gaussian
from halfmode.lensing.simulation.sources.stamp import COSMOS_ZERO_POINT, Stamp

MAGNITUDE_RANGE = 17.3, 22.3
COSMOS_NOISE_RMS = 0.003
Rng = np.random.Generator


def _draw_log_uniform(rng: Rng, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _compute_elliptical_coordinates(
    shape: tuple[int, int], centre: np.ndarray, angle: float, axis_ratio: float
) -> tuple[np.ndarray, ...]:
    """Return coordinates along an ellipse's major and minor axes, the latter divided by `axis_ratio`.

    `centre` is the (row, column) offset from the centre of an image of `shape`.
    """
    y, x = (
        np.arange(length, dtype=np.float32) - np.float32((length - 1) / 2 + offset)
        for length, offset in zip(shape, centre, strict=True)
    )
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    return x * cos + y[:, None] * sin, y[:, None] * (cos / axis_ratio) - x * (sin / axis_ratio)


def _evaluate_sersic(radius_squared: np.ndarray, half_light_radius: float, sersic_index: float) -> np.ndarray:
    """Evaluate an unnormalised Sérsic profile with a softened centre."""
    scaled_radius_squared = (radius_squared + 0.1) / half_light_radius**2
    return np.exp(-(2 * sersic_index - 1 / 3) * np.exp(np.log(scaled_radius_squared) * (0.5 / sersic_index)))


def _draw_random_field(rng: Rng, shape: tuple[int, int], scale: float) -> np.ndarray:
    """Draw a Gaussian random field with unit variance and a power-law spectrum on scales below `scale` pixels."""
    ky, kx = (fft.fftfreq(shape[0]).astype(np.float32), fft.rfftfreq(shape[1]).astype(np.float32))
    amplitude = (ky[:, None] ** 2 + kx**2 + (2 * np.pi * scale) ** -2) ** -rng.uniform(0.4, 0.9)
    modes = (rng.random((*amplitude.shape, 2), np.float32) - 0.5).view(np.complex64)[..., 0]
    field = fft.irfft2(modes * amplitude, shape)
    return (field - field.mean()) / field.std()


def _draw_spiral_disc(
    rng: Rng, u: np.ndarray, v: np.ndarray, half_light_radius: float, random_field: np.ndarray
) -> np.ndarray:
    """Draw a Sérsic disc on the coordinates (u, v), modulated by logarithmic spiral arms and by `random_field`."""
    radius_squared = u * u + v * v
    winding_rate, handedness = rng.uniform(0.5, 2.5), rng.choice([-1, 1]).item()
    winding_angle = winding_rate * np.log(radius_squared + (0.2 * half_light_radius) ** 2) * handedness
    arm_count, phase = rng.choice([1, 2, 2, 2, 3, 4]).item(), rng.uniform(0, 7)
    arm_modulation = np.cos(arm_count * (np.arctan2(v, u) + winding_angle) + phase)
    arm_modulation *= rng.uniform(0, 1) * radius_squared / (radius_squared + (0.3 * half_light_radius) ** 2)
    return _evaluate_sersic(radius_squared, half_light_radius, rng.uniform(0.5, 1.6)) * np.exp(
        arm_modulation + rng.uniform(0, 0.8) * random_field
    )


def _add_clumps(rng: Rng, disc: np.ndarray) -> None:
    """Add unresolved star-forming clumps to `disc` in place, preferentially on its bright pixels."""
    candidate_pixels = rng.integers(disc.size, size=400)
    weights = disc.flat[candidate_pixels].astype(float) ** 0.7
    clump_pixels = rng.choice(candidate_pixels, rng.integers(1, 25), p=weights / weights.sum())
    relative_fluxes = rng.lognormal(0, 1, len(clump_pixels))
    disc.flat[clump_pixels] += (
        relative_fluxes / relative_fluxes.sum() * disc.sum() * _draw_log_uniform(rng, 0.003, 0.15)
    )


def _draw_starlight(rng: Rng, shape: tuple[int, int], half_light_radius: float) -> np.ndarray:
    """Draw a disc and a bulge with unit total flux, sometimes with a dust lane or a nucleus, before PSF convolution."""
    centre_scatter = rng.choice([0.5, 0.1 * half_light_radius], p=[0.75, 0.25])
    centre = rng.normal(0, centre_scatter, 2)
    angle, axis_ratio = rng.uniform(0, np.pi), rng.uniform(0.15, 1)
    u, v = _compute_elliptical_coordinates(shape, centre, angle, axis_ratio)
    random_field = _draw_random_field(rng, shape, half_light_radius * rng.uniform(0.05, 0.5))
    disc = _draw_spiral_disc(rng, u, v, half_light_radius, random_field * rng.choice([0.1, 1], p=[0.25, 0.75]).item())
    if rng.random() < 0.5:
        _add_clumps(rng, disc)
    bulge_fraction = [rng.uniform(0, 0.08), rng.uniform(0.05, 0.5), rng.uniform(0.5, 1)][rng.integers(3)]
    bulge_u, bulge_v = _compute_elliptical_coordinates(
        shape, centre, angle + rng.normal(0, 0.4), rng.uniform(max(axis_ratio, 0.4), 1)
    )
    bulge_radius = half_light_radius * (0.08 + 0.8 * bulge_fraction) * _draw_log_uniform(rng, 0.5, 1.6)
    bulge = _evaluate_sersic(bulge_u * bulge_u + bulge_v * bulge_v, bulge_radius, rng.uniform(1, 5))
    light = disc * float((1 - bulge_fraction) / disc.sum()) + bulge * float(bulge_fraction / bulge.sum())
    light *= np.exp(random_field[::-1, ::-1] * _draw_log_uniform(rng, 0.005, 0.3))
    if rng.random() < 0.25:
        dust_lane_offset = (v * axis_ratio - rng.normal(0, 0.1 * half_light_radius)) / rng.uniform(
            1, 2 + 0.15 * half_light_radius
        )
        light *= np.exp(
            -rng.uniform(0.2, 1.5) * np.exp(0.5 * random_field - np.minimum(dust_lane_offset * dust_lane_offset, 30))
        )
    light /= light.sum()
    if rng.random() < 0.4:
        row, column = np.clip(np.round((np.array(shape) - 1) / 2 + centre).astype(int), 0, np.array(shape) - 1)
        light[row, column] += _draw_log_uniform(rng, 0.001, 0.06)
    return light


def _apply_random_psf(rng: Rng, light: np.ndarray) -> np.ndarray:
    """Convolve `light` with a random double-Gaussian PSF, and normalise it to unit flux."""
    core_sigma, wing_fraction = rng.uniform(0.9, 1.6), rng.uniform(0.1, 0.3)
    blurred = (
        convolve_with_gaussian(light, core_sigma) * (1 - wing_fraction)
        + convolve_with_gaussian(light, core_sigma * rng.uniform(2.5, 4)) * wing_fraction
    )
    return blurred / blurred.sum()


def _draw_drizzled_noise(rng: Rng, shape: tuple[int, int]) -> np.ndarray:
    """Draw correlated noise whose RMS is within a factor of 2 of that of COSMOS, in e⁻/s."""
    noise = convolve_with_gaussian(rng.random(shape, np.float32) - 0.5, rng.uniform(0.45, 0.9))
    return noise * float(COSMOS_NOISE_RMS * _draw_log_uniform(rng, 0.5, 2) / noise.std())


def _draw_stamp_shape(rng: Rng, half_light_radius: float) -> tuple[int, int]:
    side_lengths = np.clip(half_light_radius * rng.uniform(4, 9) * rng.uniform(0.7, 1.2, 2), 64, 240)
    return fft.next_fast_len(int(side_lengths[0]), real=True), fft.next_fast_len(int(side_lengths[1]), real=True)


def _draw_flux(rng: Rng) -> float:
    return convert_magnitude_to_electron_rate(rng.uniform(*MAGNITUDE_RANGE), COSMOS_ZERO_POINT)


def generate_galaxy(rng: Rng) -> Stamp:
    """Generate a galaxy with a bulge and a spiral disc, and optionally clumps, a dust lane, a nucleus and noise."""
    half_light_radius = _draw_log_uniform(rng, 8, 55)
    shape = _draw_stamp_shape(rng, half_light_radius)
    pixels = _apply_random_psf(rng, _draw_starlight(rng, shape, half_light_radius)) * _draw_flux(rng)
    if rng.random() < 0.9:
        pixels += _draw_drizzled_noise(rng, shape)
    return Stamp(pixels, zero_point=COSMOS_ZERO_POINT)


def generate_smooth_galaxy(rng: Rng) -> Stamp:
    """Generate a noiseless low-index Sérsic profile, on a stamp large enough that its edge has negligible flux."""
    u, v = _compute_elliptical_coordinates((240, 240), np.zeros(2), rng.uniform(0, np.pi), rng.uniform(0.5, 1))
    light = convolve_with_gaussian(_evaluate_sersic(u * u + v * v, rng.uniform(18, 24), rng.uniform(0.5, 1.2)), 2.0)
    return Stamp(light * float(_draw_flux(rng) / light.sum()), zero_point=COSMOS_ZERO_POINT)


def augment_galaxy(rng: Rng, stamp: Stamp) -> Stamp:
    """Rescale a real `stamp` to a random flux, and with probability 1/2 blend it with a procedural galaxy."""
    shape = _draw_stamp_shape(rng, stamp.half_light_radius)
    shape = max(shape[0], stamp.pixels.shape[0]), max(shape[1], stamp.pixels.shape[1])
    margins = [
        ((padded_length - length) // 2, (padded_length - length + 1) // 2)
        for padded_length, length in zip(shape, stamp.pixels.shape, strict=True)
    ]
    pixels = np.pad(stamp.pixels / stamp.flux, margins)
    # Scaling the flux also scales the noise, so cap the flux to keep the noise realistic.
    second_differences = np.abs(np.diff(stamp.pixels / stamp.flux, 2))
    flux = min(_draw_flux(rng), 6 * COSMOS_NOISE_RMS / max(float(np.median(second_differences)), 1e-12))
    if rng.random() < 0.5:
        synthetic = _apply_random_psf(
            rng, _draw_starlight(rng, shape, stamp.half_light_radius * _draw_log_uniform(rng, 0.5, 1.5))
        )
        pixels += (synthetic - pixels) * rng.uniform(0.1, 0.7)
    pixels *= flux
    if rng.random() < 0.9:
        pixels += _draw_drizzled_noise(rng, shape)
    return Stamp(pixels, zero_point=COSMOS_ZERO_POINT)
