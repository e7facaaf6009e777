# Fine-tunes SmolLM2-135M with LoRA: only the adapters are trained and averaged. Small enough for CPUs.
# With no data.files it trains on text that comes with Python; pass --set data.files=[your.txt].
name: lora-smollm2-135m
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  lora: {rank: 16, alpha: 32}
  stages: 2
data:
  sequence_length: 128
  validation_fraction: 0.05
training:
  optimizer: muon
  total_tokens: 102_400
  microbatch_size: 2
  microbatches_per_step: 4
  lr: 5e-4
  weight_decay: 0
diloco:
  tokens_per_round: 20_480
