# Answer a question with a span of a synthetic case note.
max_length: 64
task:
  kind: extractive_qa
  train: example:icd10/notes-train.jsonl
  dev: example:icd10/notes-dev.jsonl
  test: example:icd10/notes-test.jsonl
  text: [question, note]
  label: answer
teacher: {epochs: 4}
distill:
  - {method: ofa, layers: 3, hidden: [192, 128], epochs: 3}
goal: {max_drop: 5}
export: {finish: {steps: 100}}
