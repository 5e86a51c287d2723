"""Making a pipeline of a torch dataset."""
