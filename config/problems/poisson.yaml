# Eq. 7.
domain: {x: [0, 2*pi]}
equations:
  - u_xx = -sin(x) - 100*sin(10*x)
conditions:
  x = 0: u = 0
  x = 2*pi: u = 0
solution: {u: sin(x) + sin(10*x)}
