"""Step executors, which run the forward pass, the backward pass and the update of one training step."""
