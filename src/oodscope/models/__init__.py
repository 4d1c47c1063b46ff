"""Opening a model, tapping its layers, and the reference networks."""
