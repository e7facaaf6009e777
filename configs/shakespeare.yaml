# A byte-level Llama on Tiny Shakespeare, at the size and token budget of nanoGPT's CPU example.
# Put the text beside this file, or pass --set data.files=[path/to/tinyshakespeare.txt].
name: shakespeare
seed: 0
model:
  config: {model_type: llama, hidden_size: 128, intermediate_size: 352, num_hidden_layers: 4, num_attention_heads: 4}
  stages: 2
data:
  files: [tinyshakespeare.txt]
  tokenizer: bytes
  sequence_length: 64
  validation_fraction: 0.1
training:
  total_tokens: 1536000
  microbatch_size: 6
  microbatches_per_step: 2
  lr: 3e-3
  precision: auto
  min_peers: 1
diloco:
  tokens_per_round: 38400
compression:
  activations: uint8
  gradients: uint8
  deltas: uint8
