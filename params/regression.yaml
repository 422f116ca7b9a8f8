# Predict the similarity of two diagnosis phrases, from 0 to 4. Dotted names select nested fields.
max_length: 64
task:
  kind: regression
  train: example:icd10/notes-train.jsonl
  dev: example:icd10/notes-dev.jsonl
  test: example:icd10/notes-test.jsonl
  text: [first.phrase, second.phrase]
  label: closeness
  metric: spearman
distill:
  - {method: ofa, layers: 3, hidden: [192, 128], epochs: 3}
goal: {min_speedup: 5}
export: {finish: {steps: 100}}
