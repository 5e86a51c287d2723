"""Predicts a rank's bursts of compute, memory and network use, learnt from generated models."""
