"""The validated run: what the organiser writes, and what peers are given."""
