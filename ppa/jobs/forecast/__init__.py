"""Forecasts of a model's step time and resource use, made without training it."""
