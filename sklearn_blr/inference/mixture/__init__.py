"""A mixture posterior over a model's weights."""
