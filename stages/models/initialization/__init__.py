"""Initial weights for students and new heads."""
