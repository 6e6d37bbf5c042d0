# yaml-language-server: $schema=recipe.schema.json
# The shapes of Llama 3.1 8B, for benchmarks. Weights are filled at load: nothing is downloaded, and the output is noise.
model:
  weights: random
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 131072
    rms_norm_eps: 1.0e-5
    tie_word_embeddings: false
    rope_parameters:
      rope_type: llama3
      rope_theta: 500000
      factor: 8
      low_freq_factor: 1
      high_freq_factor: 4
      original_max_position_embeddings: 8192
drafter:
  kind: copy
