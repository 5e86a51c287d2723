"""The demand side: what a training job does with its time."""
