format: 1
key: 29e26d6ef80e6bc150d7
parent_key: ad70a985b50d571a12d4
status: ok
stopped_because: it ran all its epochs
run:
  problem:
    spec:
      domain:
        x:
        - '0'
        - '1'
        t:
        - '0'
        - '1'
      fields:
      - u
      constants: {}
      equations:
      - u_t - u_xx = 0
      conditions:
        t = 0:
        - u = sin(pi*x)
        x = 0:
        - u = 0
        x = 1:
        - u = 0
      periodic: []
      solution:
        u: exp(-pi^2*t)*sin(pi*x)
      data: null
      reference: null
  network:
    depth: 2
    width: 6
    activation: tanh
    initialisation: glorot
    units: given
  seed: 0
  precision: float32
  grid:
    x: 8
    t: 4
  samples: null
  stage:
    loss: model
    optimizer: adam
    epochs: 4
    learning_rate: 0.001
    decay:
      factor: 1.0
      every: 1000
    warmup: 0
    restart: true
    weights:
      residual: 1.0
      initial: 1.0
      boundary: 1.0
      supervised: 0.0
      data: 0.0
    anneal: 1.0
    derivative_weights:
    - 0.0
    - 1.0
    frequency_power: 0.0
    supervised: []
    sampling: fresh
    points:
      residual: 32
      initial: 8
      boundary: 8
      data: 10000000
    compress: true
    scoring: null
    log_every: 100
    checkpoint_every: null
    predictions: some
    patience: null
  switch_epoch: null
machine:
  device: cpu
  threads: 1
  hardware: x86_64
  compiled: false
versions:
  lossjump: 0.1.0
  python: 3.11.7
  torch: 2.13.0+cpu
  numpy: 2.4.6
  sympy: 1.14.0
files:
  history.csv: 008400ff12e5eb41465f68c6b2b2c609a3427e7a48978961a42e55c7d5e7f5d9
  predictions.npz: 9e78fec15d592458babcfe8df80f8959391dfee128b02bcefb48fc0f89d8f342
  checkpoint.pt: 5d9484df4a6e6719b93015113f0be465ea412e04f10e7e6afafb2dd38831bc67
