"""The size of the region that is read around a lens, which bounds the field of its fit."""

# The radius of a fit's field is this multiple of the Einstein radius.
FIELD_RADIUS_IN_EINSTEIN_RADII = 2.8
# The radius in arcsec of the largest field that a fit tries if the Einstein radius is unknown.
LARGE_FIELD_RADIUS = 9.0


def compute_field_width(theta_E: float | None) -> float:
    """Compute the side length in arcsec that contains every field of a fit, plus 10% for an off-centre lens."""
    return 2.2 * max(LARGE_FIELD_RADIUS, FIELD_RADIUS_IN_EINSTEIN_RADII * (theta_E or 0))
