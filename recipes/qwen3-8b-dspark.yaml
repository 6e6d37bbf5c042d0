# yaml-language-server: $schema=recipe.schema.json
# Qwen3-8B with DeepSpec's DSpark drafter. The BF16 bundle takes about 19 GB.
model:
  checkpoint: Qwen/Qwen3-8B
drafter:
  checkpoint: deepseek-ai/dspark_qwen3_8b_block7
