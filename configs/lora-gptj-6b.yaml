# Fine-tunes GPT-J-6B with LoRA. Put your documents beside this file, or pass --set data.files=[your.jsonl].
# If the hub has only pickled weights for this revision, the organiser converts them, and peers get them
# through the swarm: 12 GB from the organiser's uplink.
name: lora-gptj-6b
model:
  pretrained: EleutherAI/gpt-j-6b
  revision: float16
  lora: {rank: 16, alpha: 32}
  stages: 14
data:
  files: [corpus.jsonl]
  sequence_length: 1024
  validation_fraction: 0.01
training:
  optimizer: muon
  total_tokens: 50_000_000
  microbatch_size: 1
  microbatches_per_step: 16
  lr: 2e-4
  weight_decay: 0
diloco:
  tokens_per_round: 500_000
