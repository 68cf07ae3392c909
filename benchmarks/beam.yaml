domain: {x: [0, 1], t: [0, 1]}
equations: u_tt + u_xxxx = 0
conditions:
  t = 0: [u = sin(pi*x), u_t = 0]
  x = 0: [u = 0, u_xx = 0]
  x = 1: [u = 0, u_xx = 0]
solution: sin(pi*x)*cos(pi^2*t)
