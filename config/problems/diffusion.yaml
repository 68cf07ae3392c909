# Eq. 10.
domain: {x: [-pi, pi], t: [0, 1]}
equations:
  - u_t - u_xx = exp(-t)*(3/2*sin(2*x) + 8/3*sin(3*x) + 15/4*sin(4*x) + 63/8*sin(8*x))
conditions:
  t = 0: u = sin(x) + sin(2*x)/2 + sin(3*x)/3 + sin(4*x)/4 + sin(8*x)/8
  x = -pi: u = 0
  x = pi: u = 0
solution: {u: exp(-t)*(sin(x) + sin(2*x)/2 + sin(3*x)/3 + sin(4*x)/4 + sin(8*x)/8)}
