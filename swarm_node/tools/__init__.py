"""What users do around a run: check a config, export the model, evaluate it and sample from it."""
