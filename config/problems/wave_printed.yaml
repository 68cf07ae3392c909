# Eq. 11 as printed. With no initial velocity, it has many solutions.
domain: {x: [-pi, pi], t: [0, 10]}
equations:
  - u_tt - u_xx = 0
conditions:
  t = 0: u = sin(x)
  x = -pi: u = sin(t)
  x = pi: u = sin(t)
solution: {u: sin(x - t)}
