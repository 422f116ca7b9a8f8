"""Predictions from a saved model."""
