"""The normalising flow from a galaxy image to its subhalo mass function: build, train, check and predict."""
