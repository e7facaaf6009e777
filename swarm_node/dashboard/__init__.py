"""What a seed shows of its run: a web page, Prometheus, metrics.jsonl and TensorBoard files."""
