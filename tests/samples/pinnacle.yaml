# The 22 problems of PINNacle (Hao et al., 2023), restated. The test makes up the tables named under
# `inputs`, and the coefficients of poisson2d_ms are made up too. Where the benchmark leaves out a
# condition that its problem needs, one is added and marked.
burgers1d:
  domain: {x: [-1, 1], t: [0, 1]}
  constants: {nu: 0.01/pi}
  equations: u_t + u*u_x = nu*u_xx
  conditions: {t = 0: u = -sin(pi*x), boundary: u = 0}
burgers2d:
  domain: {x: [0, 4], y: [0, 4], t: [0, 1]}
  fields: [u, v]
  inputs: [u0, v0]
  equations:
    - u_t + u*u_x + v*u_y = 0.001*laplace(u)
    - v_t + u*v_x + v*v_y = 0.001*laplace(v)
  conditions: {t = 0: [u = u0, v = v0]}
  periodic: [x, y]
poisson2d_c:
  domain: {x: [-0.5, 0.5], y: [-0.5, 0.5]}
  cut: {discs: (abs(x) - 0.3)^2 + (abs(y) - 0.3)^2 < 0.01}
  equations: laplace(u) = 0
  conditions: {discs: u = 0, boundary: u = 1}
poisson2d_cg:
  domain: {x: [-1, 1], y: [-1, 1]}
  cut:
    discs: >-
      (x - 0.5)^2 + (y - 0.5)^2 < 0.04 or (x - 0.4)^2 + (y + 0.4)^2 < 0.16
      or (x + 0.2)^2 + (y + 0.7)^2 < 0.01 or (x + 0.6)^2 + (y - 0.5)^2 < 0.09
  equations: 64*u - laplace(u) = 10*(17 + x^2 + y^2)*sin(pi*x)*sin(4*pi*y)
  conditions: {discs: u = 1, boundary: u = 0.2}
poisson3d_cg:
  domain: {x: [0, 1], y: [0, 1], z: [0, 1]}
  definitions:
    r2: x^2 + y^2 + z^2
    f: >-
      20*exp(sin(pi*x) + sin(10*pi*y) + sin(5*pi*z))*(r2 - 1)/(r2 + 1)
      + 100*sin(pi*x)*sin(10*pi*y)*sin(5*pi*z)
  cut:
    balls: >-
      (x - 0.4)^2 + (y - 0.3)^2 + (z - 0.6)^2 < 0.04 or (x - 0.6)^2 + (y - 0.7)^2 + (z - 0.6)^2 < 0.04
      or (x - 0.2)^2 + (y - 0.8)^2 + (z - 0.7)^2 < 0.01 or (x - 0.6)^2 + (y - 0.2)^2 + (z - 0.3)^2 < 0.01
  equations: where(z < 0.5, 64, 100)*u - laplace(u) = f
  conditions: {boundary: u_n = 0}
poisson2d_ms:
  domain: {x: [-10, 10], y: [-10, 10]}
  definitions:
    a0: where(y < -6, 1, where(y < -2, 8, where(y < 2, 6, where(y < 6, 4, 2))))
    a1: where(y < -6, 4, where(y < -2, 2, where(y < 2, 9, where(y < 6, 7, 5))))
    a2: where(y < -6, 7, where(y < -2, 5, where(y < 2, 3, where(y < 6, 1, 8))))
    a3: where(y < -6, 1, where(y < -2, 8, where(y < 2, 6, where(y < 6, 4, 2))))
    a4: where(y < -6, 4, where(y < -2, 2, where(y < 2, 9, where(y < 6, 7, 5))))
    a: where(x < -6, a0, where(x < -2, a1, where(x < 2, a2, where(x < 6, a3, a4))))
  equations: -div(a*grad(u)) = 1/a + a*cos(pi*x/4)*cos(pi*y/4)
  conditions: {boundary: u_n + u = 0}
heat2d_vc:
  domain: {x: [0, 1], y: [0, 1], t: [0, 5]}
  inputs: [a]
  equations: u_t = div(a*grad(u)) + 200*sin(pi*x)*sin(5*pi*y)*sin(pi*t)
  conditions: {t = 0: u = 0, boundary: u = 0}
heat2d_ms:
  domain: {x: [0, 1], y: [0, 1], t: [0, 5]}
  equations: u_t = u_xx/(500*pi)^2 + u_yy/pi^2
  conditions: {t = 0: u = sin(20*pi*x)*sin(pi*y), boundary: u = 0}
  solution: sin(20*pi*x)*sin(pi*y)*exp(-(1 + 1/625)*t)
heat2d_cg:
  domain: {x: [-8, 8], y: [-12, 12], t: [0, 3]}
  definitions: {row: 'min(abs(y), abs(abs(y) - 6))'}
  cut:
    large: (abs(x) - 4)^2 + (abs(abs(y) - 6) - 3)^2 < 1 or x^2 + row^2 < 1
    small: (abs(x) - 3.2)^2 + row^2 < 0.16
  equations: u_t = laplace(u)
  conditions: {t = 0: u = 0, large: u_n = 5 - u, small: u_n = 1 - u, boundary: u_n = 0.1 - u}
heat2d_lt:
  domain: {x: [0, 1], y: [0, 1], t: [0, 100]}
  equations: u_t = 0.001*laplace(u) + 5*sin(u^2)*(1 + 2*sin(pi*t/4))*sin(4*pi*x)*sin(2*pi*y)
  conditions: {t = 0: u = sin(4*pi*x)*sin(3*pi*y), boundary: u = 0}
ns2d_c:
  domain: {x: [0, 1], y: [0, 1]}
  fields: [u, v, p]
  equations: &steady
    - u*u_x + v*u_y + p_x = 0.01*laplace(u)
    - u*v_x + v*v_y + p_y = 0.01*laplace(v)
    - u_x + v_y = 0
  conditions: {y = 1: [u = 4*x*(1 - x), v = 0], boundary: [u = 0, v = 0], x = 0 and y = 0: p = 0}
ns2d_cg:
  domain: {x: [0, 4], y: [0, 2]}
  fields: [u, v, p]
  cut: {step: x < 2 and y > 1}
  equations: *steady
  conditions:
    x = 0: [u = 4*y*(1 - y), v = 0]
    x = 4: [p = 0, v_n = 0]  # v_n is added
    boundary: [u = 0, v = 0]
ns2d_lt:
  domain: {x: [0, 2], y: [0, 1], t: [0, 5]}
  fields: [u, v, p]
  definitions: {f: -sin(pi*x)*sin(pi*y)*sin(pi*t)}
  equations:
    - u_t + u*u_x + v*u_y + p_x = 0.01*laplace(u) + f
    - v_t + u*v_x + v*v_y + p_y = 0.01*laplace(v) + f
    - u_x + v_y = 0
  conditions:
    t = 0: [u = 0, v = 0]
    x = 0: [u = sin(pi*y)*(sin(pi*t) + sin(3*pi*t) + sin(5*pi*t)), v = 0]
    x = 2: [p = 0, v_n = 0]  # v_n is added
    boundary: [u = 0, v = 0]
wave1d:
  domain: {x: [0, 1], t: [0, 1]}
  definitions: {g: sin(pi*x)*cos(2*pi*t) + sin(4*pi*x)*cos(8*pi*t)/2}
  equations: u_tt = 4*u_xx
  conditions: {t = 0: [u = g, u_t = 0], boundary: u = 0}
  solution: g
wave2d_cg:
  domain: {x: [-1, 1], y: [-1, 1], t: [0, 5]}
  inputs: [c]
  equations: u_tt/c = laplace(u)
  conditions: {t = 0: [u = exp(-((x + 0.5)^2 + y^2)/0.18), u_t = 0], boundary: u_n = 0}
# The benchmark gives g as this problem's solution, but g_tt = -pi^2 g and g_xx + 2 g_yy = pi^2 g.
# So g only supplies the initial and boundary values, and there is no `solution`.
wave2d_ms:
  domain: {x: [0, 1], y: [0, 1], t: [0, 100]}
  definitions: {g: (sin(pi*x)*sinh(pi*y) + sinh(3*pi*x)*sin(2*pi*y))*cos(pi*t)}
  equations: u_tt = u_xx + 2*u_yy
  conditions: {t = 0: [u = g, u_t = 0], boundary: u = g}  # u_t is added
gray_scott:
  domain: {x: [-1, 1], y: [-1, 1], t: [0, 200]}
  fields: [u, v]
  equations:
    - u_t = 1e-5*laplace(u) + 0.04*(1 - u) - u*v^2
    - v_t = 5e-6*laplace(v) - 0.1*v + u*v^2
  conditions:
    t = 0:
      - u = 1 - exp(-80*((x + 0.05)^2 + (y + 0.02)^2))
      - v = exp(-80*((x - 0.05)^2 + (y - 0.02)^2))
  periodic: [x, y]  # added
kuramoto_sivashinsky:
  domain: {x: [0, 2*pi], t: [0, 1]}
  equations: u_t + 100/16*u*u_x + 100/16^2*u_xx + 100/16^4*u_xxxx = 0
  conditions: {t = 0: u = cos(x)*(1 + sin(x))}
  periodic: x  # added
poisson5d:
  domain: {a: [0, 1], b: [0, 1], c: [0, 1], d: [0, 1], e: [0, 1]}
  definitions: {g: sin(pi*a/2) + sin(pi*b/2) + sin(pi*c/2) + sin(pi*d/2) + sin(pi*e/2)}
  equations: -laplace(u) = pi^2/4*g
  conditions: {boundary: u = g}
  solution: g
heat5d:
  domain: {x1: [-1, 1], x2: [-1, 1], x3: [-1, 1], x4: [-1, 1], x5: [-1, 1], t: [0, 1]}
  definitions: {r2: x1^2 + x2^2 + x3^2 + x4^2 + x5^2, g: exp(r2/2 + t)}
  cut: {outside: r2 > 1}
  equations: u_t = laplace(u)/5 - r2*g/5
  conditions: {t = 0: u = g, outside: u_n = g}
  solution: g
poisson_inverse:
  domain: {x: [0, 1], y: [0, 1]}
  fields: [u, a]
  definitions: {g: sin(pi*x)*sin(pi*y), k: 1/(1 + x^2 + y^2 + (x - 1)^2 + (y - 1)^2)}
  equations: div(a*grad(u)) = div(k*grad(g))
  conditions: {boundary: a = k}
  solution: {u: g, a: k}
heat_inverse:
  domain: {x: [-1, 1], y: [-1, 1], t: [0, 1]}
  fields: {u: [x, y, t], a: [x, y]}
  definitions: {g: exp(-t)*sin(pi*x)*sin(pi*y), k: 2 + sin(pi*x)*sin(pi*y)}
  equations: u_t - div(a*grad(u)) = -g - div(k*grad(g))
  conditions: {boundary: a = 2}
  solution: {u: g, a: k}
