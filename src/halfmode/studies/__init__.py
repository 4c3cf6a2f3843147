"""The demo, and the reproductions of two papers."""
