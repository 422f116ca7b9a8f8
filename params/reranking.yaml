# Distil a cross-encoder that reranks the ten ICD-10-CM titles which an embedder finds for a diagnosis.
# The documents are 1,500 codes' titles, and each query is a synonym that ICD-10-CM lists under one of them.
task:
  kind: reranking
  documents: example:icd10-search/corpus.jsonl
  queries: example:icd10-search/queries.jsonl
  train: example:icd10-search/qrels/train.tsv
  dev: example:icd10-search/qrels/dev.tsv
  test: example:icd10-search/qrels/test.tsv
  top_k: 10
teacher: {model: cross-encoder/ms-marco-MiniLM-L6-v2}
distill:  # Training is shorter than by default, so that the pipeline takes a few minutes on two cores.
  - {method: kd, student: 3x192, steps: 100}
goal: {min_speedup: 2}
export: {finish: {steps: 0}}
