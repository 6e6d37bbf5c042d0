# yaml-language-server: $schema=recipe.schema.json
# The shapes of Qwen3-8B and of its DSpark drafter, for benchmarks. Weights are filled at load, and the output is noise.
model:
  weights: random
  config: &target
    model_type: qwen3
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 40960
    rope_theta: 1000000
drafter:
  weights: random
  config:
    <<: *target
    architectures: [Qwen3DSparkModel]
    num_hidden_layers: 5
    target_layer_ids: [1, 9, 17, 25, 33]
    block_size: 7
    mask_token_id: 151669
    markov_rank: 256
