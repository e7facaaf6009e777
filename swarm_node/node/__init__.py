"""The wiring and life cycle of a peer, a seed and a local swarm."""
