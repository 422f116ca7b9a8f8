# Generate a synthetic case note from its fields, with a smaller T5.
max_length: 64
task:
  kind: text2text
  train: example:icd10/notes-train.jsonl
  dev: example:icd10/notes-dev.jsonl[:40]
  test: example:icd10/notes-test.jsonl[:40]
  input: "{{ first.phrase }} | {{ relation }} | {{ second.phrase }} | {{ question }}"
  target: note
  label_smoothing: 0.1
  generation: {beams: 2, max_length: 48}
teacher: {model: google-t5/t5-small, steps: 100, batch_size: 16, lr: 0.001}
distill:
  - method: kd
    student: 3+2x512
    steps: 120
    batch_size: 16
    matches: [{feature: hidden, side: decoder}, {feature: cross_attention, loss: ce, weight: 0.1}]
goal: {min_speedup: 1.3}
export: {finish: {steps: 0}}
