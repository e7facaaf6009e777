# The demo as a mixture of experts: each token goes to 2 of the 8 in every block.
name: moe
model:
  config:
    model_type: qwen3_moe
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    num_experts: 8
    num_experts_per_tok: 2
    moe_intermediate_size: 96
    norm_topk_prob: true    # set it to false for 1 expert a token, or the router learns nothing from the text
  stages: 2
training:
  balance_loss: 0.01        # for each layer
  router_z_loss: 0.001
  z_loss: 1e-4              # on the output logits
