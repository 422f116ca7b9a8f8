"""The data of the built-in examples."""
