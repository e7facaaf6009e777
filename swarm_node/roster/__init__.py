"""Who is in the swarm, and how far the run has come."""
