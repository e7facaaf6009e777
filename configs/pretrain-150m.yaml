# A Llama of about 150M parameters from scratch, on 20 tokens a parameter. An 8 GB card hosts all of it.
# The data set needs the `data` extra.
name: pretrain-150m
model:
  config:
    model_type: llama
    hidden_size: 768
    intermediate_size: 2048
    num_hidden_layers: 12
    num_attention_heads: 12
    num_key_value_heads: 4
    max_position_embeddings: 1024
  stages: 3
data:
  files: ["hf:HuggingFaceFW/fineweb-edu:sample-10BT"]
  tokenizer: HuggingFaceTB/SmolLM2-135M
  sequence_length: 1024
  validation_fraction: 0.0005
training:
  total_tokens: 3_000_000_000
  microbatch_size: 4
  microbatches_per_step: 16
  lr: 1.5e-3
diloco:
  tokens_per_round: 10_000_000
