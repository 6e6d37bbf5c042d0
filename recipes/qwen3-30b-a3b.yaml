# yaml-language-server: $schema=recipe.schema.json
# Qwen3-30B-A3B in Qwen's FP8 release, about 31 GB, with copied drafts: it has no MTP layer.
model:
  checkpoint: Qwen/Qwen3-30B-A3B-Instruct-2507-FP8
drafter:
  kind: copy
