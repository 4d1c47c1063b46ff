"""Changes to raw inputs: style shifts, synthetic outliers, distortions and attacks."""
