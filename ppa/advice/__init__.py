"""Choosing a strategy from a profile: the cost model, objectives and mixes. See docs/model.md."""
