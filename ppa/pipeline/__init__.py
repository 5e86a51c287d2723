"""Pipelines as frozen data: sources, stages, field types, splits and fingerprints."""
