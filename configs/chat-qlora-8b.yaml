# Tunes Qwen3-8B on chats with QLoRA: adapters on a base that peers hold in 4 bits. Peers need the `nf4` extra.
# Put your chats beside this file, or pass --set data.files=[your.jsonl].
name: chat-qlora-8b
model:
  pretrained: Qwen/Qwen3-8B
  lora: {rank: 16, alpha: 32, base: nf4}
  stages: 6
data:
  files: [chats.jsonl]
  sequence_length: 2048
  validation_fraction: 0.02
training:
  epochs: 2
  microbatch_size: 1
  microbatches_per_step: 8
  optimizer: adamw
  lr: 2e-4
  beta1: 0.9
  weight_decay: 0
diloco:
  tokens_per_round: 500_000
