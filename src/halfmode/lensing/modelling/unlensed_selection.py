"""Choose the unlensed components by their evidence: sparse Bayesian learning (Tipping & Faul 2003, AISTATS).

With C the data's covariance under the source, the lens light and the linearised mass, a component with columns Φ
raises ln evidence by qᵀ(1 + S)⁻¹q / 2 - ln|1 + S| / 2, where S = ΦᵀC⁻¹Φ and q = ΦᵀC⁻¹d. Light that has its
counter-images is explained by the source, so its q is small. Components are added greedily while that gain exceeds
the prior's penalty for one more component.
"""

from dataclasses import replace

import numpy as np
from scipy import fft, ndimage

from halfmode.lensing.modelling.imaging_operator import compute_gram_matrix
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.optimiser import LinearisedModel, optimise_mass
from halfmode.lensing.modelling.settings import UNLENSED
from halfmode.lensing.modelling.unlensed_light import COLUMNS_PER_COMPONENT, UnlensedComponent, build_component_columns
from halfmode.runtime.progress import log

# A component's gain is about (S/N)² / 2. A peak of half the (S/N)² that it needs can reach it once its shape is fitted.
_MIN_CANDIDATE_SNR = np.sqrt(UNLENSED.component_penalty)


def propose_components(inversion: Inversion, whitened_image: np.ndarray, sign: int = 1) -> list[UnlensedComponent]:
    """Return components at the peaks of `sign` × `whitened_image` in position and size, the most significant first."""
    operator, data = inversion.operator, inversion.operator.imaging_data
    weight = (data.weight * operator.fit_mask).astype(np.float32)
    side_length = fft.next_fast_len(len(weight) + 16, real=True)
    shape = side_length, side_length
    k_squared = (2 * np.pi) ** 2 * (fft.fftfreq(side_length)[:, None] ** 2 + fft.rfftfreq(side_length) ** 2)
    # The first matched filter is that of an outlier pixel.
    variances = np.square([0, *UNLENSED.candidate_widths]) * data.core_variance
    filters = [data.get_transfer_function(side_length, index > 0) for index in range(len(variances))]
    spectra = (filters * np.exp(-variances[:, None, None] * k_squared / 2)).astype(np.complex64)
    image = sign * operator.to_image(whitened_image).astype(np.float32) * weight
    norms = fft.irfft2(fft.rfft2(weight, shape) * fft.rfft2(fft.irfft2(spectra, shape) ** 2).conj(), shape)
    norms = np.maximum(norms, 1e-4 * norms.max((1, 2), keepdims=True))
    snr = fft.irfft2(fft.rfft2(image, shape) * spectra.conj(), shape) / np.sqrt(norms)
    snr = snr[:, : len(weight), : len(weight)] * operator.fit_mask
    is_peak = snr == ndimage.maximum_filter(snr, 3, mode="constant")
    is_peak[0] = snr[0] > 0.8 * ndimage.maximum_filter(snr[1], 3)  # every pixel along the track of a cosmic ray
    peaks = np.argwhere(is_peak & (snr > _MIN_CANDIDATE_SNR + 0.7))
    components = []
    for level, row, column in peaks[np.argsort(-snr[*peaks.T])][: UNLENSED.max_component_count]:
        x, y = data.to_image_plane(row, column).tolist()
        variance = float(variances[level]) * data.pixel_scale**2
        components.append(UnlensedComponent(x, y, (variance, 0.0, variance), sign, bool(level == 0)))
    return components


def _compute_normal_equations(
    model: LinearisedModel, columns: np.ndarray, replaces_components: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return (S, q) of `columns`. If `replaces_components`, C leaves out the inversion's present components."""
    inversion, mass = model.inversion, model.inversion.mass
    vectors = np.concatenate([columns, inversion.component_image[None] * replaces_components])
    projected = np.concatenate([model.projected_jacobian, inversion.project_onto_basis(vectors)], 1)
    # The components' rows come last, so the leading block of the Cholesky factor is that of the model without them.
    projected = projected[: len(projected) - len(inversion.basis.component_columns) * replaces_components]
    vectors = np.concatenate([model.jacobian, vectors])
    products = compute_gram_matrix(vectors)
    products += np.diag(1e-5 * products.diagonal()) - compute_gram_matrix(projected.T)  # the jitter exceeds rounding
    gradient, count = (vectors @ inversion.residual + products[-1])[:-1], len(mass.parameters)
    gradient[:count] -= (mass.parameters - mass.mean) / mass.effective_sigma**2
    mass_precision = products[:count, :count] + np.diag(mass.effective_sigma**-2)
    regression = np.linalg.solve(mass_precision, products[:count, count:-1]).T
    curvature = products[count:-1, count:-1] - regression @ products[:count, count:-1]
    return curvature, gradient[count:] - regression @ gradient[:count]


def select_components(
    model: LinearisedModel, candidates: list[UnlensedComponent], penalty: float, replaces_components: bool
) -> tuple[tuple[UnlensedComponent, ...], float]:
    """Return the `candidates` that each raise ln evidence by over `penalty`, and their total gain less the penalties.

    Each selected component is adjusted by one Gauss-Newton step, and the σ of its flux's prior is its fitted flux.
    """
    if not candidates:
        return (), 0.0
    operator, size = model.inversion.operator, COLUMNS_PER_COMPONENT
    columns = build_component_columns(tuple(candidates), operator)
    curvature, gradient = _compute_normal_equations(model, columns, replaces_components)
    indices, total_gain = np.arange(len(gradient)).reshape(-1, size), 0.0
    flux_by_index: dict[int, float] = {}
    # S and q, conditional on the components that are selected so far.
    conditional_curvature, conditional_gradient = curvature.copy(), gradient.copy()
    while len(flux_by_index) < UNLENSED.max_component_count:
        blocks, gradients = conditional_curvature[indices[:, :, None], indices[:, None]], conditional_gradient[indices]
        fluxes = np.where(blocks[:, 0, 0] > 0, np.maximum(gradients[:, 0], 0), 0) / np.maximum(blocks[:, 0, 0], 1e-30)
        fluxes[list(flux_by_index)] = 0
        precisions, gradients = np.eye(size) + fluxes[:, None, None] ** 2 * blocks, fluxes[:, None] * gradients
        means = np.linalg.solve(precisions, gradients[..., None])[..., 0]
        gains = ((means * gradients).sum(1) - np.linalg.slogdet(precisions)[1]) / 2 * (means[:, 0] > 0)
        if gains[best := int(gains.argmax())] <= penalty:
            break
        flux_by_index[best], total_gain = float(fluxes[best]), total_gain + gains[best] - penalty
        coupling = conditional_curvature[:, indices[best]] * fluxes[best]
        conditional_gradient -= coupling @ means[best]
        conditional_curvature -= coupling @ np.linalg.solve(precisions[best], coupling.T)
    rows, scales = indices[list(flux_by_index)].ravel(), np.repeat(list(flux_by_index.values()), size)
    precision = np.eye(len(rows)) + curvature[np.ix_(rows, rows)] * np.outer(scales, scales)
    coefficients = np.linalg.solve(precision, scales * gradient[rows]).reshape(-1, size)
    components = tuple(
        replace(candidates[index], flux=candidates[index].flux * flux).apply_coefficients(row, operator.imaging_data)
        for (index, flux), row in zip(flux_by_index.items(), coefficients, strict=True)
    )
    return components, float(total_gain)


def _remove_multiply_imaged(inversion: Inversion, candidates: list[UnlensedComponent]) -> list[UnlensedComponent]:
    """Return the `candidates` that are outliers, or whose counter-images, were they lensed, are not in the data."""
    operator, data = inversion.operator, inversion.operator.imaging_data
    ray_indices = np.arange(operator.centre_rays.stop)
    theta = operator.ray_positions[:, ray_indices]
    beta = inversion.mass.shoot_rays(theta)
    light = inversion.residual + inversion.lensed_source_image + inversion.component_image

    def has_counter_image(candidate: UnlensedComponent) -> bool:
        offsets = theta - np.array([[candidate.x], [candidate.y]], np.float32)
        squared_distances = (offsets**2).sum(0) / candidate.compute_observed_variance(data)
        if candidate.is_outlier or (is_near := squared_distances < 9).sum() < 4:
            return False
        # The candidate as a Gaussian in the source plane, whose other images are rendered with and without tolerance.
        images = [np.exp(-np.minimum(squared_distances, 60) / 2)]
        offsets = beta - np.average(beta[:, is_near], 1, images[0][is_near])[:, None]
        covariance = np.cov(beta[:, is_near], aweights=images[0][is_near], bias=True)
        for blur in (0.2 * data.pixel_scale, UNLENSED.counter_image_tolerance * inversion.mass.theta_E):
            squares = (np.linalg.inv(covariance + blur**2 * np.eye(2)) @ offsets * offsets).sum(0)
            images.append(np.exp(-np.minimum(squares, 60) / 2) * (squared_distances > 12))
        image, counter_images, aperture = operator.apply_psf(ray_indices, np.array(images))
        expected, observed = aperture @ counter_images * (image @ light) / (image @ image + 1e-30), aperture @ light
        return bool(observed > 0.3 * expected and min(expected, observed) > 2 * np.linalg.norm(aperture) > 1e-3)

    return [candidate for candidate in candidates if not has_counter_image(candidate)]


def update_components(inversion: Inversion, is_source_converged: bool) -> Inversion:
    """Select the components again, from the present ones and from the peaks of the residual and of the arcs.

    Gaussians describe an arc more economically than a source that is still too coarse. Until `is_source_converged`,
    light with a counter-image is therefore not a candidate, and nor is absorption, which can cancel a wrong image.
    """
    model = LinearisedModel(inversion)
    candidates = propose_components(inversion, inversion.residual)
    candidates += propose_components(inversion, inversion.residual + inversion.lensed_source_image)
    if is_source_converged:
        candidates += [item for item in propose_components(inversion, inversion.residual, -1) if not item.is_outlier]
    if candidates := list(dict.fromkeys(candidates)):
        flux_columns = build_component_columns(tuple(candidates), inversion.operator, column_count=1)
        curvature, gradient = _compute_normal_equations(model, flux_columns, replaces_components=True)
        snr = gradient / np.sqrt(np.maximum(curvature.diagonal(), 1e-30))
        order = np.argsort(-snr)[: UNLENSED.max_component_count]
        candidates = [candidates[index] for index in order if snr[index] > _MIN_CANDIDATE_SNR]
    if candidates and not is_source_converged:
        candidates = _remove_multiply_imaged(inversion, candidates)
    candidates += inversion.basis.components
    components, _ = select_components(model, candidates, UNLENSED.component_penalty, replaces_components=True)
    if not (components or inversion.basis.components):
        return inversion
    return inversion.replace_components(components).update_prior_variances()


def try_point_source(inversion: Inversion) -> Inversion:
    """Return `inversion` with a star in place of one sharp peak of the arcs, if that raises the evidence.

    The source and the mass adapt to a star on an arc until little residual remains, so the linear gain of its
    component is too small. The most promising peak is therefore refitted in full.
    """
    operator, data = inversion.operator, inversion.operator.imaging_data
    sigma = np.sqrt(data.core_variance)
    image = ndimage.gaussian_filter(operator.to_image(inversion.residual + inversion.lensed_source_image), sigma / 2)
    # The smallest curvature is large at a point, and small along an arc.
    yy, xy, xx = (ndimage.gaussian_filter(image, sigma, order) for order in ((2, 0), (1, 1), (0, 2)))
    sharpness = -((xx + yy) / 2 + np.hypot((xx - yy) / 2, xy)) * np.sqrt(data.weight) * operator.fit_mask
    peaks = np.argwhere((sharpness == ndimage.maximum_filter(sharpness, 3)) & (sharpness > 0))
    positions = data.to_image_plane(*peaks[np.argsort(-sharpness[*peaks.T])][:8].T).T.tolist()
    candidates = [UnlensedComponent(x, y, (0.0, 0.0, 0.0)) for x, y in positions]
    components, _ = select_components(LinearisedModel(inversion), candidates, 0.5, replaces_components=False)
    if not components:
        return inversion
    # A broad prior on the flux lets the star take over from the source.
    trial = inversion.replace_components(
        (*inversion.basis.components, replace(components[0], flux=5 * components[0].flux))
    )
    for _ in range(2):
        trial = optimise_mass(trial.update_prior_variances().update_prior_variances(), max_step_count=2)
        if trial.log_evidence < inversion.log_evidence - UNLENSED.component_penalty:
            return inversion
    trial = update_components(trial, is_source_converged=True)
    log.debug("Point source: Δ ln evidence %.0f", trial.log_evidence - inversion.log_evidence)
    return trial if trial.log_evidence > inversion.log_evidence + UNLENSED.component_penalty else inversion


def _is_on_arcs(inversion: Inversion, positions: np.ndarray) -> np.ndarray:
    """Return whether the lensed source is significant at each of the image-plane `positions` (2, count)."""
    operator, data = inversion.operator, inversion.operator.imaging_data
    arc_snr = data.compute_snr_map(operator.to_image(inversion.lensed_source_image), np.sqrt(data.core_variance))
    indices = positions[::-1] / data.pixel_scale + np.array(data.centre)[:, None]
    return ndimage.map_coordinates(arc_snr, indices, order=1) > _MIN_CANDIDATE_SNR


def remove_components_on_arcs(inversion: Inversion) -> Inversion:
    """Return `inversion` without the Gaussian components on the arcs, or `inversion` itself if there are none.

    They are selected where the residual is largest, so they absorb part of the signal of any halo.
    """
    components = inversion.basis.components
    is_on_arcs = _is_on_arcs(inversion, np.reshape([(item.x, item.y) for item in components], (-1, 2)).T)
    retained = tuple(item for item, flag in zip(components, is_on_arcs, strict=True) if item.is_outlier or not flag)
    if len(retained) == len(components):
        return inversion
    return inversion.replace_components(retained).update_prior_variances().update_prior_variances()


def remove_unlensed_light_on_arcs(inversion: Inversion) -> Inversion:
    """As `remove_components_on_arcs`, and also without the image-plane splines on the arcs."""
    if splines := inversion.unlensed_splines:
        positions = [
            (np.array(level.knots[::-1]) - level.knots_per_side // 2) * level.spacing for level in splines.levels
        ]
        is_retained = ~_is_on_arcs(inversion, np.concatenate(positions, 1))
        levels = zip(splines.levels, splines.split_by_level(is_retained), strict=True)
        splines = replace(
            splines,
            levels=tuple(level.select_knots(mask) for level, mask in levels),
            variances=splines.variances[is_retained],
        )
        active_columns = inversion.active_columns[np.concatenate([np.ones(len(inversion.source), bool), is_retained])]
        inversion = replace(inversion, unlensed_splines=splines, active_columns=active_columns).update_prior_variances()
    return remove_components_on_arcs(inversion)
