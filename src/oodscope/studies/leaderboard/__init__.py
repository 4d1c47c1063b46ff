"""Every detector and `auto`, beside pytorch-ood's, on many kinds of model and data."""
