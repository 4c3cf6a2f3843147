"""A semi-analytic mock of the DREAMS simulation suite, named "stand-in" in commands and settings."""
