# yaml-language-server: $schema=recipe.schema.json
# Qwen3-8B with copied drafts. The download and the BF16 bundle take about 16 GB each.
model:
  checkpoint: Qwen/Qwen3-8B
drafter:
  kind: copy
