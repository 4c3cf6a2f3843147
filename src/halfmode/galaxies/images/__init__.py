"""Mock telescope images of star particles, and the reader of observed galaxy images."""
