# Distil a sentence-transformers teacher on unlabelled text, into students that share its vector space.
# The scored pairs are used only for evaluation.
max_length: 64
task:
  kind: embedding
  test: example:icd10/notes-test.jsonl
  text: [first.phrase, second.phrase]
  label: closeness
corpus: [example:icd10/unlabelled.txt, example:icd10/train.csv]
teacher: {model: sentence-transformers/all-MiniLM-L6-v2}
distill:
  - {method: ofa, layers: 3, hidden: [192, 128], epochs: 3}
goal: {max_drop: 25}
export: {finish: {steps: 100}}
