"""Models, their initialization and their serialization."""
