"""Exporting a model to a runtime, and measuring its latency there."""
