# yaml-language-server: $schema=recipe.schema.json
# Qwen3.5-0.8B with its MTP drafter. It is small enough for the CPU device.
model:
  checkpoint: Qwen/Qwen3.5-0.8B
drafter:
  kind: mtp
