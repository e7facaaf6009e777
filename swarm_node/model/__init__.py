"""Stages of any Hugging Face causal language model."""
