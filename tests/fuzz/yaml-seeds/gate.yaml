reference:
  command: python train.py --seed 1
  depends-on: [train.py, model/]
  versions: pip freeze
  timeout: 1:30:00
steps: 0:2
timeout: 10m
total-timeout: 1h 30m
max-jobs: 20
false-alarm-rate: 0.1%
calibrate: true
dir: runs/checks
candidates:
  tp2: torchrun --nproc-per-node 2 train.py --tp 2
  tp{tp}-pp{pp}:
    command: |
      torchrun train.py \
        --tp {tp} --pp {pp} ${HOME}
    matrix: {tp: [1, 2], pp: [2, 4]}
    rules: rules.yaml
    narrow: no
    false-alarm-rate: 1e-3
