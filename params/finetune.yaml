# Fine-tune task-agnostic students: run corpus-only.yaml up to Distill, then this file. Each task needs one such file.
max_length: 64
task: {train: "example:icd10/train.csv", dev: "example:icd10/dev.csv", test: "example:icd10/test.csv", label: chapter}
distill:  # `method: ofa` would learn from the fine-tuned teacher too.
  - {method: finetune, init: runs/corpus-only/distill-1/model}
goal: {min_speedup: 5}
export: {finish: {steps: 400}}
