# yaml-language-server: $schema=recipe.schema.json
# A small chat model that runs on any CPU. Its drafts are copied from the request's own text.
name: smollm2-135m
model:
  checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  kind: copy
