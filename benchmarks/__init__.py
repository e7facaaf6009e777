"""swarm-node beside the alternatives. README.md has the method."""
