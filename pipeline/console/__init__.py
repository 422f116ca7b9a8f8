"""What a command prints: progress, step status and result summaries."""
