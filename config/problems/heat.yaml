# Eq. 9.
domain: {x: [0, 1], t: [0, 1]}
equations:
  - u_t - u_xx = 0
conditions:
  t = 0: u = sin(pi*x)
  x = 0: u = 0
  x = 1: u = 0
solution: {u: exp(-pi^2*t)*sin(pi*x)}
