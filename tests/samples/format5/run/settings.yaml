format: 5
key: 188c2f28cc4ff8575e45
parent_key: 42187566357cf870c5cf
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
      constants: {}
      inputs: {}
      definitions: {}
      data: null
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
      reference: null
      experiments: {}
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
  history.csv: b3fb475e7406d58ec60005dc8c72eeec4d30300926b54e0f36f16aef6b5549ec
  predictions.npz: d500bfb4a911b327e61545e2a1e9e00734b3672e502f7fc74e94f28450a2b80b
  checkpoint.pt: cda63a7434f5311f8a5b72bfad971ef5783d088f7e18f6dd1fe0e1153bcf8017
