"""Bursts of compute, memory and network within a step, learnt from generated models."""
