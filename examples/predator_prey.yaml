# Prey u and predators v in a closed channel. How fast the prey spreads is unknown.
domain: {x: [0, 1], t: [0, 2]}
fields: [u, v]
constants: {D: {fit: 0.01}}
equations:
  - u_t = D*u_xx + 2*u*(1 - u) - 3*u*v
  - v_t = 0.01*v_xx + 3*u*v - v
conditions:
  t = 0: [u = 0.5 + 0.4*cos(2*pi*x), v = 0.3 + 0.2*cos(pi*x)]
  x = 0: [u_x = 0, v_x = 0]
  x = 1: [u_x = 0, v_x = 0]
data: predator_prey.csv
reference: {file: predator_prey.npz, axes: [x, t]}
