"""libp2p, the DHT, and calls between peers."""
