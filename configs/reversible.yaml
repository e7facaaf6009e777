# The demo with reversible blocks: a peer keeps no activations for the microbatches that it has in flight.
name: reversible
model:
  config: {model_type: reversible, hidden_size: 128, intermediate_size: 352, num_hidden_layers: 4, num_attention_heads: 4}
  stages: 4
compression:
  # Inputs are rebuilt from outputs that have been through both of these, so both need to be precise.
  activations: uint16
  returned_activations: uint16
  gradients: uint16
