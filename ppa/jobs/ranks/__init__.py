"""Real data-parallel ranks, which train a model on generated inputs."""
