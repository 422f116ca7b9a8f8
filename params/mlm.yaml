# Adapt a masked language model to diagnosis phrases. Another project can take runs/mlm/teacher/model as its teacher.
max_length: 64
task: {kind: mlm, whole_word: true}
corpus: [example:icd10/unlabelled.txt, example:icd10/train.csv]
teacher: {model: distilbert/distilbert-base-uncased, epochs: 1}
distill:
  - {method: ofa, layers: 3, hidden: 256, epochs: 2}
goal: {min_speedup: 2}
export: {finish: {steps: 100}}
