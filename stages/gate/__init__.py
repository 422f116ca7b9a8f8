"""Whether a model meets the goal and may be published: `evidence` measures, `rules` checks and `selection` selects."""
