# Answer questions about images of shapes. The teacher feeds DINOv2 features to T5, and the students shrink both.
max_length: 32
image_size: 56
task:
  kind: vqa
  train: example:easy-vqa/train.jsonl
  dev: example:easy-vqa/dev.jsonl
  test: example:easy-vqa/test.jsonl
  images: example:easy-vqa/images
  answers: train
teacher: {model: google-t5/t5-small, image_encoder: facebook/dinov2-small, steps: 300, lr: 0.001, dropout: 0}
distill:
  - {method: ofa, layers: [3, 2], decoder_layers: 1, hidden: 256, image_layers: 4, steps: 900}
goal: {max_drop: 3, min_speedup: 3}
export: {finish: {steps: 0}}
