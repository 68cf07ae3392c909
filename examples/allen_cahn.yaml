# Phase separation on a ring: smooth bumps sharpen into fronts.
domain: {x: [-1, 1], t: [0, 1]}
constants: {epsilon: 0.002}
equations:
  - u_t = epsilon*u_xx + 5*u - 5*u^3
conditions:
  t = 0: u = 0.5*sin(pi*x) + 0.3*cos(2*pi*x)
periodic: [x]
data: allen_cahn.csv
reference: {file: allen_cahn.npz, axes: [x, t]}
