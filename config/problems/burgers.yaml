# Eq. 8. The paper prints u(x, 0) = -sin(x), which contradicts its boundary values.
domain: {x: [-1, 1], t: [0, 1]}
constants: {nu: 0.01/pi}
equations:
  - u_t + u*u_x = nu*u_xx
conditions:
  t = 0: u = -sin(pi*x)
  x = -1: u = 0
  x = 1: u = 0
solution: cole_hopf
