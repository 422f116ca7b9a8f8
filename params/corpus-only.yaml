# Task-agnostic distillation: only the relation loss, on unlabelled text. Run it up to Evaluate.
max_length: 64
corpus: [example:icd10/unlabelled.txt]
teacher: {model: sentence-transformers/all-MiniLM-L6-v2}
distill:
  - {method: ofa, layers: [3, 2], hidden: [192, 128], batch_size: 8, epochs: 2}
