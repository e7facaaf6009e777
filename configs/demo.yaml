# The built-in demo, written out: a small byte-level Llama on text that comes with Python. Copy it to start a config.
name: demo
seed: 0
model:
  stages: 2                 # add `config: {model_type: ...}` or `pretrained: NAME` for another model
data:
  files: []                 # paths, globs or URLs, relative to this file
  sequence_length: 64
  validation_fraction: 0.1  # the end of the data, never trained on
training:
  total_tokens: 400_000     # over the whole swarm
  microbatch_size: 6        # sequences
  microbatches_per_step: 2  # a replica's inner step
  lr: 3e-3
diloco:
  min_steps: 5              # of a replica, in a round; rounds also grow to suit the links
compression:
  activations: uint8
  gradients: uint8
  deltas: uint8
