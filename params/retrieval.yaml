# Distil a query encoder that searches the teacher's index: find the ICD-10-CM code of a diagnosis.
# The documents are 1,500 codes' titles, and each query is a synonym that ICD-10-CM lists under one of them.
task:
  kind: retrieval
  documents: example:icd10-search/corpus.jsonl
  queries: example:icd10-search/queries.jsonl
  train: example:icd10-search/qrels/train.tsv
  dev: example:icd10-search/qrels/dev.tsv
  test: example:icd10-search/qrels/test.tsv
teacher: {model: sentence-transformers/all-MiniLM-L6-v2}
distill:  # Training is shorter than by default, so that the pipeline takes a few minutes on two cores.
  - {method: kd, student: 2x384, steps: 150}
goal: {min_speedup: 2}
export: {finish: {steps: 0}}
