"""Metrics on arrays of inputs, labels and class probabilities. Nothing here takes a model."""
