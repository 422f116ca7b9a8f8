# Find the diagnoses in a synthetic case note.
max_length: 64
task:
  kind: tagging
  train: example:icd10/notes-train.jsonl
  dev: example:icd10/notes-dev.jsonl
  test: example:icd10/notes-test.jsonl
  text: tokens
  label: tags
teacher: {crf: true, epochs: 2}
distill:
  - {method: ofa, layers: 3, hidden: [192, 128], epochs: 3}
goal: {max_drop: 5}
export: {finish: {steps: 100}}
