"""A model's step time and use of resources, without training it."""
