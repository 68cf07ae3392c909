# Eq. 11, with the initial velocity that makes its solution unique.
domain: {x: [-pi, pi], t: [0, 10]}
equations:
  - u_tt - u_xx = 0
conditions:
  t = 0: [u = sin(x), u_t = -cos(x)]
  x = -pi: u = sin(t)
  x = pi: u = sin(t)
solution: {u: sin(x - t)}
