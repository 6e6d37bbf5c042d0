# yaml-language-server: $schema=recipe.schema.json
# The shapes and storage of Qwen3.8-Flash in 4-bit, for benchmarks: 98 GiB of weights, which are filled at load.
# Nothing is downloaded, and the output is noise.
model:
  weights: random
  quantize: nvfp4
  config:
    model_type: qwen4_exp
    vocab_size: 248320
    hidden_size: 2560
    num_hidden_layers: 48
    full_attention_interval: 4
    max_position_embeddings: 262144
    eos_token_id: 248044
    mtp_num_hidden_layers: 1

    num_attention_heads: 24
    num_key_value_heads: 2
    head_dim: 256
    rope_parameters: {rope_theta: 10000000, partial_rotary_factor: 0.25}
    indexer_n_heads: 4
    indexer_kv_heads: 1
    indexer_head_dim: 128
    indexer_compress_ratio: 4
    indexer_budget: 2048

    linear_num_key_heads: 16
    linear_num_value_heads: 48
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    output_gate_type: sigmoid

    num_experts: 512
    num_experts_per_tok: 10
    moe_intermediate_size: 640
    shared_expert_intermediate_size: 640

    hc_count: 4
    hc_lowrank: 320
    ple_layer_ids: [2]
    ple_embed_dim: 2560
    ngram_size: 3
    heads_per_ngram: 8
    ngram_vocab_size_base: 20000000
    split_ngram_parts: 128
drafter:
  kind: mtp
  reuse_selection: true
widths: [1, 2, 3, 4, 5, 6]
capacities:
  concurrency: 4
