"""The training job's side: watching it, reading its traces, and predicting its speed."""
