format: 4
key: e3c120bd9057fec71921
parent_key: cdbc463b3e65c4f76570
run:
  network:
    depth: 2
    width: 6
    activation: tanh
    fourier_features: null
    initialisation: glorot
    units: given
    waves: 0
  seed: 0
  precision: float32
  grid:
    x: 8
    t: 4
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
    linearized: false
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
      growth: 1.0
    compress: true
    scoring: null
    log_every: 100
    checkpoint_every: null
    predictions: some
    patience: null
    tolerance: 0.0
    without: []
  problem:
    spec:
      domain:
        x:
        - '0'
        - '1'
        t:
        - '0'
        - '1'
      parameters: []
      coordinates: null
      fields:
      - u
      constants: {}
      inputs: {}
      definitions: {}
      cut: {}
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
  samples: null
  switch_epoch: null
status: ok
stopped_because: it ran all its epochs
machine:
  device: cpu
  threads: 1
  hardware: x86_64
  compiled: false
versions:
  lossjump: 0.1.0
  python: 3.14.8
  torch: 2.16.0
  numpy: 2.6.0
  sympy: 1.14.0
files:
  history.csv: 0ef3836b497d9eb4e8062697faed32abc96c1b97192c611364434e0f049ce6e9
  predictions.npz: d500bfb4a911b327e61545e2a1e9e00734b3672e502f7fc74e94f28450a2b80b
  checkpoint.pt: 742695657e0e2c935a22e9d564b651aeac51b9f977ed013db2dbc193a7d0b959
