# A model of 2M parameters in about a minute on a CPU. It runs as it is, on the demo's model-written text:
# put your own files, folders or sites under `sources`.
run_dir: ../runs/laptop

sources:
  pages:
    path: ../mallam/demo_site/**/*.html
    license: Model-written for the demo
  text:
    path: ../mallam/demo_text
    license: Model-written for the demo

tokenizer:
  vocab_size: 1024
pack:
  context: 128
model: small
train:
  steps: 60
  global_batch: 16
  workers: 2
  precision: fastest
checkpoint:
  every_steps: 20
