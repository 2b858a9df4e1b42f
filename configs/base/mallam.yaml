# What the three MaLLaM models share: one corpus, one tokenizer, one set of shards, and the original's recipe.
extends: ../sources/mallam.yaml
data_dir: ../../runs/mallam-data

dedup:
  threshold: 0.95
  scope: source # the original compared documents within each source; `all` also finds copies between them
tokenizer:
  vocab_size: 32_000
pack:
  context: 4096

train:
  optimizer: adamw
  schedule: warmup_decay
  lr: 1e-4
  warmup_steps: 2000
  weight_decay: 0.1
  betas: [0.9, 0.999]
  eps: 1e-8
  clip: 1.0
  precision: bf16
  device: gpu
  price_per_gpu_hour: 0.885 # USD 17,000 for 80 GPUs over 10 days
checkpoint:
  every_steps: 50
  keep_last: 5
eval:
  heldout_tokens: 1M

plan:
  gpu: a100-80gb
  link_gbps: 1600 # eight InfiniBand adapters of 200 Gb/s; Ethernet without RDMA gives nearer 25
  # What the original counted, until shards exist. Its 31.7B of web text is divided here by guess.
  tokens: {lowyat: 12B, cari: 10B, carigold: 4.7B, news: 5B, code: 41B, madlad: 15B, instructions: 1.6B, papers: 1.1B}
k8s:
  profile: aks
  storage:
    size: 1536GiB # the corpus, and the checkpoints of all three models
  workers:
    max_pods: 5
    rdma: {rdma/ib: 8} # without it, ZeRO-3 spends most of each step waiting for the network
