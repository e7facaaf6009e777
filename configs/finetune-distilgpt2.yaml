# Fine-tunes every weight of distilgpt2. Small enough for CPUs.
# With no data.files it trains on text that comes with Python; pass --set data.files=[your.txt].
name: finetune-distilgpt2
model:
  pretrained: distilbert/distilgpt2
  stages: 2
data:
  sequence_length: 128
  validation_fraction: 0.05
training:
  optimizer: adamw  # as it was pretrained with
  total_tokens: 102_400
  microbatch_size: 2
  microbatches_per_step: 4
  lr: 1e-4
  weight_decay: 0.01
diloco:
  tokens_per_round: 20_480
