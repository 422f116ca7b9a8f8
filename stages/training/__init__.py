"""The training loop, with its step executors, callbacks, optimizer and checkpoints."""
