# Classify the relation between two diagnoses in a synthetic case note.
max_length: 64
task:
  kind: relation
  train: example:icd10/notes-train.jsonl
  dev: example:icd10/notes-dev.jsonl
  test: example:icd10/notes-test.jsonl
  text: note
  subject: first.span
  object: second.span
  label: relation
teacher: {epochs: 2}
distill:
  - {method: ofa, layers: 3, hidden: [192, 128], epochs: 3}
goal: {min_speedup: 5}
export: {finish: {steps: 100}}
