"""Rounds and commits."""
