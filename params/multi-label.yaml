# Predict all the ICD-10-CM chapters that a synthetic case note mentions.
max_length: 64
task:
  kind: classification
  multi_label: true
  train: example:icd10/notes-train.jsonl
  dev: example:icd10/notes-dev.jsonl
  test: example:icd10/notes-test.jsonl
  text: note
  label: chapters
distill:
  - {method: ofa, layers: 3, hidden: [192, 128], epochs: 3}
goal: {max_drop: 10}
export: {finish: {steps: 100}}
