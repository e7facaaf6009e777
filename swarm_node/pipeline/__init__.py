"""Microbatches."""
