"""Choosing a strategy: the cost model, objectives and mixes. See docs/reference/model.md."""
