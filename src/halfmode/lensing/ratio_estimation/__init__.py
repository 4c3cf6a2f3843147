"""The neural likelihood-ratio estimator: preprocessing, network, training, calibration, evaluation and validation."""
