"""The loss terms of distillation."""
