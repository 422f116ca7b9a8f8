"""Training objectives: supervised, self-critical, and distillation from a teacher."""
