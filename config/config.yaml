# docs/configuration.md describes every key. Any key under `scales` may also be given at the top
# level, here or with --config or --configfile, and then applies at every scale.

scale: quick
seeds: [0]
device: auto
precision: float32

# Used under profiles/slurm. A null value selects the cluster's default.
cluster:
  account: null
  cpu_partition: null
  gpu_partition: null
  gpu_model: null
  constraint: null
  max_minutes: 1440

scales:
  # Every number that the paper states. docs/readings.md gives the reasons for the others.
  paper:
    claim_seeds: [0, 1, 2, 3, 4]

    # Settings that several experiments inherit with `like`.
    shared:
      figure1:
        problem: poisson
        network: {depth: 3, width: 320, initialisation: fan_in, units: centred}
        grid: {x: 5120}
        pretrain:
          epochs: 100000
          learning_rate: 1e-3
          decay: {factor: 0.92, every: 1000}
          checkpoint_every: 10000
          log_every: 500
          predictions: all
        switch:
          loss: model
          epochs: 10000
          learning_rate: 1e-4
          sampling: grid
          weights: {residual: 1, initial: 10, boundary: 10, supervised: 0}
        switch_epochs: [20000, 50000, 80000]
        learning_rates: [1e-3, 1e-4, 1e-5, 1e-6]
      section3:
        network: {depth: 5, width: 40, activation: tanh, initialisation: glorot, units: given}
        grid: {x: 500, t: 11}
        pretrain:
          epochs: 50000
          learning_rate: 1e-3
          decay: {factor: 0.92, every: 1000}
          log_every: 500
        switch:
          loss: model
          epochs: 50000
          learning_rate: 1e-4
          decay: {factor: 0.95, every: 1000}
          sampling: fresh
          points: {residual: 8192, initial: 100, boundary: 100}
          weights: {residual: 1, initial: 1, boundary: 1}

    experiments:
      poisson_tanh: {like: figure1, network: {activation: tanh}}
      poisson_relu3: {like: figure1, network: {activation: relu3}}
      heat: {like: section3, problem: heat}
      burgers: {like: section3, problem: burgers, switch: {learning_rate: 1e-5}}
      diffusion: {like: section3, problem: diffusion}
      wave: {like: section3, problem: wave_printed}
      multistage:
        problem: poisson
        network: {depth: 2, width: 40, activation: tanh, initialisation: fan_in, units: centred}
        grid: {x: 5120}
        pretrain:
          epochs: 20000
          learning_rate: 1e-3
          decay: {factor: 0.92, every: 1000}
          log_every: 500
        switch:
          loss: model
          epochs: 80000
          learning_rate: 1e-4
          sampling: grid
          supervised: [{x: 2*pi/3}]
          weights: {residual: 1, initial: 10, boundary: 10, supervised: 10}
          predictions: all
      # The target `stages` runs every multistage_* experiment: a sweep over the settings that
      # section 4 of the paper does not state.
      multistage_constant: {like: multistage, learning_rates: [1e-3, 1e-4, 1e-5]}
      multistage_decay:
        {like: multistage, switch: {learning_rate: 1e-3, decay: {factor: 0.95, every: 1000}}}
      multistage_glorot: {like: multistage, network: {initialisation: glorot}}
      multistage_relu3: {like: multistage, network: {activation: relu3}}
      # These two controls need a pretraining of their own.
      heat_float64: {like: heat, precision: float64}
      heat_dense: {like: heat, grid: {t: 101}}
      # One factor at a time. It is not in the paper, so `quick` has the same settings. SOAP
      # pretrains every activation to a small error; Adam leaves softplus far behind.
      architectures:
        problem: heat
        network: {depth: 3, width: 40, activation: tanh, initialisation: glorot, units: given}
        grid: {x: 16, t: 21}
        pretrain:
          optimizer: soap
          epochs: 2000
          learning_rate: 1e-2
          decay: {factor: 0.92, every: 40}
          log_every: 500
        switch:
          loss: model
          epochs: 500
          learning_rate: 1e-4
          points: {residual: 256, initial: 32, boundary: 32}
          scoring: {x: 32, t: 20}
        seeds: [0, 1, 2]
        sham: true
        sweep:
          - network.activation: [tanh, gelu, silu, softplus]
          - network.width: [20, 40, 80]
          - network.fourier_features: [null, {count: 16, scale: 3}]
          - switch.optimizer: [adam, soap, muon]

    # Each is a branch of an experiment that is compared with a sham: a run that keeps the data loss.
    # Later epochs cannot undo a jump, so a long branch may stop early; its sham runs all epochs.
    controls:
      poisson: {claim: 1, experiment: poisson_tanh, label: Poisson, stop_after: 1000}
      burgers: {claim: 1, experiment: burgers, label: Burgers, stop_after: 2000}
      heat: {claim: 1, experiment: heat, label: heat, stop_after: 1000}
      diffusion: {claim: 1, experiment: diffusion, label: diffusion, stop_after: 2000}
      wave: {claim: 1, experiment: wave, label: wave, stop_after: 2000}
      rate4:
        {claim: 2, experiment: poisson_tanh, label: rate 1e-4, switch: {learning_rate: 1e-4, epochs: 300}}
      rate5:
        {claim: 2, experiment: poisson_tanh, label: rate 1e-5, switch: {learning_rate: 1e-5, epochs: 3000}}
      rate6:
        {claim: 2, experiment: poisson_tanh, label: rate 1e-6, switch: {learning_rate: 1e-6, epochs: 30000},
         stop_after: 2000}
      carried:
        {<<: &artefact {claim: 3, experiment: heat, stop_after: 3000}, label: Adam carried over,
         switch: {restart: false}}
      warmed_up: {<<: *artefact, label: Adam warmed up, switch: {warmup: 1000}}
      descent: {<<: *artefact, label: gradient descent, switch: {optimizer: sgd, learning_rate: 1e-4}}
      float64: {<<: *artefact, experiment: heat_float64, label: float64}
      fixed_points: {<<: *artefact, label: fixed points, switch: {sampling: fixed}}
      dense: {<<: *artefact, experiment: heat_dense, label: dense time grid}
      velocity: {<<: *artefact, experiment: wave, label: initial velocity, switch: {problem: wave}}
      first_derivative:
        claim: 4
        experiment: poisson_tanh
        label: first derivative
        switch: {loss: derivative, derivative_weights: [0, 1]}
      second_derivative:
        claim: 4
        experiment: poisson_tanh
        label: second derivative
        switch: {loss: derivative, derivative_weights: [0, 0, 1]}
        stop_after: 1000
      # A boundary weight of 10 would move the energy's minimiser far from the solution.
      ritz:
        {claim: 4, experiment: poisson_tanh, label: Deep Ritz, switch: {loss: ritz, weights: {boundary: 1e4}}}

    remedies:
      branches:
        plain: {}
        warmup: {warmup: 2000}
        anchored: {weights: {data: 1e4}, anneal: 1e-4}
        weighted: {frequency_power: 2}
        lbfgs: {optimizer: lbfgs, epochs: 450, sampling: fixed, precision: float64}
        guarded: &gauss_newton
          optimizer: guarded
          epochs: 130
          sampling: fresh
          points: {residual: 800, initial: 80, boundary: 160}
        guarded_adam: {optimizer: guarded_adam, learning_rate: 1e-3}
        scratch_adam: {scratch: true, learning_rate: 1e-3}
        scratch_gn: {<<: *gauss_newton, optimizer: gauss_newton, scratch: true}
      # The epochs give each branch of a problem about the same training time.
      experiments:
        poisson_tanh:
          switch: {scoring: {x: 2000}}
          branches: {weighted: {sampling: fresh}}
          epochs:
            {plain: 50000, warmup: 50000, anchored: 35000, weighted: 25000, lbfgs: 200, guarded: 500,
             guarded_adam: 35000, scratch_adam: 50000, scratch_gn: 600}
        burgers:
          switch: {scoring: {x: 400, t: 20}}
          branches: {weighted: {frequency_power: 1}}
          epochs: &paper_epochs
            {plain: 50000, warmup: 50000, anchored: 45000, weighted: 50000, lbfgs: 1300, guarded: 2500,
             guarded_adam: 45000, scratch_adam: 50000, scratch_gn: 2500}
        heat: {switch: {scoring: {x: 100, t: 50}}, epochs: *paper_epochs}
        diffusion: {switch: {scoring: {x: 100, t: 50}}, epochs: *paper_epochs}
        wave:
          switch: {problem: wave, scoring: {x: 100, t: 50}}
          branches: {weighted: {frequency_power: 1}}
          epochs: *paper_epochs

    # Overrides of the library's defaults for a user's problem. `quick` does not inherit them.
    study:
      network: {width: 40, waves: 40}
      switch:
        epochs: 20000
        decay: {every: 1000}
        points: {residual: 4096, initial: 200, boundary: 400}
      branches:
        guarded: &longer {epochs: 400, tolerance: 1e-9, points: {growth: 6}}
        scratch_gn: *longer

  # Overrides of `paper`: fewer epochs and points, with shorter decay intervals to match.
  quick:
    claim_seeds: [0, 1, 2]
    shared:
      figure1:
        network: {width: 64}
        grid: {x: 256}
        pretrain: {epochs: 20000, decay: {every: 500}, log_every: 100, compress: false}
        switch: {epochs: 2500, compress: false}
        switch_epochs: [10000, 20000]
        learning_rates: [1e-3, 1e-4, 1e-5]
      section3:
        grid: {x: 64}
        pretrain: {epochs: 15000, decay: {every: 300}, log_every: 200}
        switch: {epochs: 3000, decay: {every: 100}, points: {residual: 1024}}
    experiments:
      burgers: {grid: {x: 200}, pretrain: {decay: {every: 400}}}
      diffusion: {pretrain: {epochs: 30000, decay: {every: 800}}}
      multistage:
        grid: {x: 256}
        pretrain: {log_every: 200, compress: false}
        switch: {epochs: 40000, compress: false}
      heat_dense: {grid: {x: 32, t: 51}}
    # These controls run all their epochs, so that claim 1 reuses the figures' branches.
    controls:
      {poisson: &whole {stop_after: null}, burgers: *whole, heat: *whole, diffusion: *whole, wave: *whole,
       rate6: *whole, second_derivative: *whole}
    remedies:
      experiments:
        poisson_tanh:
          branches:
            weighted: {points: {residual: 256}}
            guarded: &one_axis {points: {residual: 400}}
            scratch_gn: *one_axis
          epochs:
            {plain: 30000, warmup: 30000, anchored: 21000, weighted: 28000, lbfgs: 300, guarded: 300,
             guarded_adam: 10000, scratch_adam: 30000, scratch_gn: 330}
        burgers:
          switch: &quick_decay {decay: {every: 250}}
          epochs: &quick_epochs
            {plain: 12000, warmup: 12000, anchored: 9000, weighted: 12000, lbfgs: 400, guarded: 100,
             guarded_adam: 7000, scratch_adam: 12000, scratch_gn: 120}
        heat: {switch: *quick_decay, epochs: *quick_epochs}
        diffusion: {switch: *quick_decay, epochs: *quick_epochs}
        wave: {switch: *quick_decay, epochs: *quick_epochs}

  # Overrides of `quick`: seconds per run, for tests. Its results have no scientific meaning.
  smoke:
    claim_seeds: [0]
    compile: false
    shared:
      figure1:
        network: &tiny {depth: 2, width: 8}
        grid: {x: 48}
        pretrain: {epochs: 40, checkpoint_every: 20, log_every: 10}
        switch: {epochs: 120}
        switch_epochs: [40]
        learning_rates: [1e-4]
      section3:
        network: *tiny
        grid: {x: 24}
        pretrain: &short {epochs: 40, log_every: 10}
        switch: {epochs: 120, points: &few {residual: 128, initial: 8, boundary: 8}}
    experiments:
      burgers: {grid: {x: 24}}
      diffusion: {pretrain: *short}
      multistage: {network: *tiny, grid: {x: 48}, pretrain: *short, switch: {epochs: 120}}
      heat_dense: {grid: {x: 24, t: 21}}
      architectures: {network: {depth: 2}, pretrain: *short, switch: {epochs: 120}, seeds: [0]}
    controls:
      rate4: {switch: {epochs: 120}}
      rate5: {switch: {epochs: 120}}
      rate6: {switch: {epochs: 120}}
    remedies:
      branches: {guarded: {points: *few}, scratch_gn: {points: *few}}
      experiments:
        poisson_tanh: null
        burgers: null
        heat:
          switch: {scoring: {x: 20, t: 10}}
          epochs:
            {plain: 20, warmup: 20, anchored: 20, weighted: 20, lbfgs: 3, guarded: 3, scratch_adam: 20,
             guarded_adam: 20, scratch_gn: 3}
        diffusion: null
        wave: null
    study:
      network: *tiny
      pretrain: {epochs: 4}
      switch: {epochs: 20, points: *few}
      branches: {guarded: {epochs: 3, points: *few}, scratch_gn: {epochs: 3, points: *few}}
