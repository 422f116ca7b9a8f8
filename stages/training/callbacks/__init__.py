"""What happens around training steps: logging, evaluation, stop signals and checkpoints."""
