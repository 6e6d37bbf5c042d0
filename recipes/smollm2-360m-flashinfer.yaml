# yaml-language-server: $schema=recipe.schema.json
# As smollm2-360m.yaml, with FlashInfer's chain sampler. A CUDA target needs `pip install 'recipec[flashinfer]'`.
model:
  checkpoint: HuggingFaceTB/SmolLM2-360M-Instruct
drafter:
  kind: draft_model
  checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
verifier: flashinfer
