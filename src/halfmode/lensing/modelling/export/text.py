"""Conversion of arbitrary text, such as a lens's name, for formats with a restricted character set."""

_ASCII_EQUIVALENTS = str.maketrans({"χ": "chi", "²": "2", "″": " arcsec", "θ": "theta", "γ": "gamma", "Δ": "Delta"})


def escape_unprintable(text: str) -> str:
    """Replace control characters and surrogates with their backslash escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def to_printable_ascii(text: str) -> str:
    """Spell out the symbols that halfmode's messages use, and escape all else that a FITS file cannot hold."""
    return escape_unprintable(text.translate(_ASCII_EQUIVALENTS)).encode("ascii", "backslashreplace").decode()
