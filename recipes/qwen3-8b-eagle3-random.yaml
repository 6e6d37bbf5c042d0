# yaml-language-server: $schema=recipe.schema.json
# The shapes of Qwen3-8B and of an EAGLE-3 drafter, for benchmarks. Weights are filled at load, and the output is noise.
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
    architectures: [LlamaForCausalLMEagle3]
    model_type: llama
    num_hidden_layers: 1
    draft_vocab_size: 32000
