# yaml-language-server: $schema=recipe.schema.json
# Llama 3.1 8B with the original EAGLE-3 drafter. The target is gated: accept its terms, then `hf auth login`.
model:
  checkpoint: meta-llama/Llama-3.1-8B-Instruct
drafter:
  checkpoint: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
