"""An image encoder for halos too weak to detect individually: it measures azimuthal perturbations of the ring.

With a smooth lens and source, the brightness, radius and width of an Einstein ring have Fourier series in azimuth that
decay quickly. Halos add a slowly decaying tail of relative amplitude 1e-3, which a convolutional network in half
precision does not detect. These profiles are therefore computed by fixed linear projections in float32, and the network
takes their amplitude spectra and their band-passed components as input.
"""

import math

import torch
from torch import Tensor, nn

from halfmode.inference.stored_names import register_stored_names
from halfmode.lensing.ratio_estimation.image_operations import (
    apply_signed_log,
    build_pixel_coordinates,
    compute_peak_values,
)

MODE_COUNT, ANGLE_COUNT = 40, 96
# Centres of the log-normal band-pass filters, in azimuthal mode number.
BAND_CENTRES = 6.5, 9, 12.5, 17, 23, 31
PROFILE_COUNT = 6
HIDDEN_SIZE = 64
# The smallest relative perturbation of a profile that the network should resolve.
PERTURBATION_SCALE = 1e-4


def _build_moment_matrix(side_length: int) -> Tensor:
    """Return the matrix from flattened pixels to the azimuthal Fourier modes of ∫ I r^k dA, for k = 0, 1 and 2.

    The integral is over a tapered annulus. The shape is (pixel_count, 3 × `MODE_COUNT` × 2): real and imaginary parts.
    """
    x, y = (coordinate.flatten() for coordinate in build_pixel_coordinates(torch.empty(side_length, side_length)))
    radius = torch.hypot(x, y) / (side_length / 2)
    window = (
        torch.sin(math.pi / 2 * ((1 - radius) / 0.12).clamp(0, 1))
        * torch.sin(math.pi / 2 * ((radius - 0.25) / 0.15).clamp(0, 1))
    ) ** 2
    fourier_basis = torch.polar(
        window[:, None].expand(-1, MODE_COUNT), -torch.atan2(y, x)[:, None] * torch.arange(MODE_COUNT)
    )
    radial_powers = (radius[:, None] - 0.65) ** torch.arange(3)
    return torch.view_as_real(radial_powers[:, :, None] * fourier_basis[:, None]).flatten(1)


def _build_circular_convolution(input_channels: int, output_channels: int, stride: int = 1) -> list[nn.Module]:
    """Return a 1D convolution that is periodic in azimuth, a batch norm and a hard swish."""
    return [
        nn.Conv1d(input_channels, output_channels, 3, stride, 1, padding_mode="circular"),
        nn.BatchNorm1d(output_channels),
        nn.Hardswish(),
    ]


class RingEncoder(nn.Module):
    """Encode each image as `features` values, from the azimuthal profiles of its ring."""

    features = 128
    moments: Tensor
    bands: Tensor

    def __init__(self, side_length: int) -> None:
        super().__init__()
        register_stored_names(self, azimuthal_convolutions="ripples", output_layers="together")
        self.register_buffer("moments", _build_moment_matrix(side_length), persistent=False)
        modes = torch.arange(ANGLE_COUNT // 2 + 1.0).clamp_min(0.1)
        bands = torch.exp(-0.5 * ((modes / torch.tensor(BAND_CENTRES)[:, None]).log() / 0.17) ** 2)
        self.register_buffer("bands", bands, persistent=False)
        channel_count = PROFILE_COUNT * (2 * len(BAND_CENTRES) + 1)
        self.azimuthal_convolutions = nn.Sequential(
            nn.BatchNorm1d(channel_count),
            *_build_circular_convolution(channel_count, HIDDEN_SIZE),
            *_build_circular_convolution(HIDDEN_SIZE, HIDDEN_SIZE, 2),
            *_build_circular_convolution(HIDDEN_SIZE, HIDDEN_SIZE),
        )
        spectrum_size = PROFILE_COUNT * MODE_COUNT + 1
        self.spectra = nn.Sequential(
            nn.BatchNorm1d(spectrum_size), nn.Linear(spectrum_size, HIDDEN_SIZE), nn.Hardswish()
        )
        self.output_layers = nn.Sequential(
            nn.Linear(2 * HIDDEN_SIZE, self.features), nn.LayerNorm(self.features), nn.Hardswish()
        )

    def _compute_azimuthal_profiles(self, images: Tensor, peak: Tensor) -> Tensor:
        """Return the ring's ln flux, radius and ln width against azimuth: (image_count, `PROFILE_COUNT`,
        `ANGLE_COUNT`).

        Each is computed for the intensity and for its square, which emphasises the source's core.
        """
        intensity = (images / peak[:, None, None]).flatten(1)
        modes = (torch.stack([intensity, intensity * intensity], 1) @ self.moments).unflatten(-1, (3, MODE_COUNT, 2))
        flux, first_moment, second_moment = torch.fft.irfft(torch.view_as_complex(modes), ANGLE_COUNT).unbind(2)
        # The floor on `flux` avoids dividing by noise in gaps of the ring.
        flux = torch.hypot(flux, 0.02 * flux.amax(-1, keepdim=True) + 1e-9)
        radius = first_moment / flux
        return torch.cat([flux.log(), 8 * radius, 0.25 * ((second_moment / flux - radius**2) ** 2 + 1e-7).log()], 1)

    def forward(self, images: Tensor, background: Tensor, exposure: Tensor) -> Tensor:
        """Return features (image_count, `features`). `background` is the noise rms; `exposure` is not used."""
        with torch.autocast(images.device.type, enabled=False):
            peak = compute_peak_values(images, background)
            profiles = self._compute_azimuthal_profiles(images, peak)
            modes = torch.fft.rfft(profiles, norm="forward")
            # With no negative modes, the inverse FFT gives each band's analytic signal, whose modulus is its envelope.
            band_signals = (
                torch.fft.ifft(modes[:, :, None] * self.bands, ANGLE_COUNT // 2 + 1, norm="forward").flatten(1, 2)
                / PERTURBATION_SCALE
            )
            low_pass = torch.fft.irfft(modes[..., :12], ANGLE_COUNT // 2 + 1, norm="forward")
            azimuthal_inputs = torch.cat(
                [apply_signed_log(band_signals.real.clone()), band_signals.abs().log1p(), low_pass], 1
            )
            spectra = (modes[..., :MODE_COUNT].abs() + 0.1 * PERTURBATION_SCALE).log().flatten(1)
            log_peak_snr = (peak / background).log()[:, None]
            branch_features = [
                self.azimuthal_convolutions(azimuthal_inputs).mean(-1),
                self.spectra(torch.cat([spectra, log_peak_snr], 1)),
            ]
            return self.output_layers(torch.cat(branch_features, 1))
