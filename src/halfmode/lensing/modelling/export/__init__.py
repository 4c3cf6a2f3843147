"""Conversion of lens fits to the formats of other programs: FITS, tables, lenstronomy and COOLEST."""
