burgers:
  domain: {x: [-1, 1], t: [0, 1]}
  constants: {nu: 0.01/pi}
  equations: u_t + u*u_x = nu*u_xx
  conditions: {t = 0: u = -sin(pi*x), boundary: u = 0}
  solution: cole_hopf
  samples: {rows: 1000, noise: 0.01}
string:
  domain: {x: [0, 1], t: [0, 2]}
  equations: u_tt = u_xx
  conditions: {t = 0: [u = sin(pi*x) + sin(5*pi*x)/4, u_t = 0], boundary: u = 0}
  solution: sin(pi*x)*cos(pi*t) + sin(5*pi*x)*cos(5*pi*t)/4
  samples: {rows: 600, noise: 0.02}
soliton:
  domain: {x: [-8, 8], t: [-0.5, 0.5]}
  definitions: {s: 2*sech(x - 4*t)^2}
  equations: u_t + 6*u*u_x + u_xxx = 0
  conditions: {t = -0.5: u = s, x = -8: u = s, x = 8: [u = s, "u_x = diff(s, x)"]}
  solution: s
  samples: {rows: 500}
layer:
  domain: {x: [0, 1]}
  equations: 0.004*u_xx + u_x = 0
  conditions: {x = 0: u = 0, x = 1: u = 1}
  solution: 1 - exp(-x/0.004)
  samples: {rows: 600, noise: 0.01}
peak:
  domain: {x: [-1, 1], y: [-1, 1]}
  definitions: {g: 1/(1 + 60*(x^2 + y^2))}
  equations: laplace(u) = laplace(g)
  conditions: {boundary: u = g}
  solution: g
  samples: {rows: 800}
unseen:
  domain: {t: [0, 12]}
  fields: [u, v]
  constants: {k: {fit: 1}}
  equations: [u_t = v, v_t = -k*u - 0.2*v]
  conditions: {t = 0: [u = 1, v = -0.1]}
  solution: {u: exp(-0.1*t)*cos(2*t), v: -exp(-0.1*t)*(0.1*cos(2*t) + 2*sin(2*t))}
  samples: {rows: 200, noise: 0.0001, fields: [u]}
growth:
  domain: {t: [0, 30]}
  equations: u_t = u*(1 - u)
  conditions: {t = 0: u = 1/(1 + exp(8))}
  solution: 1/(1 + exp(8 - t))
  samples: {rows: 200, noise: 0.02}
front:
  domain: {x: [-10, 30], t: [0, 10]}
  definitions: {s: 1/(1 + exp(x/sqrt(6) - 5*t/6))^2}
  equations: u_t = u_xx + u*(1 - u)
  conditions: {t = 0: u = s, boundary: u = s}
  solution: s
  samples: {rows: 600, noise: 0.02}
nagumo:
  domain: {x: [-20, 20], t: [0, 30]}
  definitions: {s: 1/(1 + exp(5 - x/sqrt(2) - 0.4*t))}
  equations: u_t = u_xx + u*(1 - u)*(u - 0.1)
  conditions: {t = 0: u = s, boundary: u = s}
  solution: s
  samples: {rows: 0}
kink:
  domain: {x: [-10, 10], t: [0, 12]}
  definitions: {s: 4*atan(exp((x + 5 - 0.8*t)/0.6))}
  equations: u_tt - u_xx + sin(u) = 0
  conditions: {t = 0: [u = s, "u_t = diff(s, t)"], boundary: u = s}
  solution: s
  samples: {rows: 0}
duffing:
  domain: {t: [0, 7]}
  equations: u_tt = u - 2*u^3
  conditions: {t = 0: [u = sech(4), u_t = sech(4)*tanh(4)]}
  solution: sech(t - 4)
  samples: {rows: 0}
cycle:
  domain: {t: [0, 10]}
  fields: [u, v]
  definitions: {r: 1/sqrt(1 + 99*exp(-2*t))}
  equations: [u_t = u - 3*v - u*(u^2 + v^2), v_t = 3*u + v - v*(u^2 + v^2)]
  conditions: {t = 0: [u = 0.1, v = 0]}
  solution: {u: r*cos(3*t), v: r*sin(3*t)}
  samples: {rows: 0}
pulse:
  domain: {t: [0, 10]}
  constants: {w: 1e-4}
  equations: u_t = -u + exp(-((t - 3.7)/w)^2)/w
  conditions: {t = 0: u = 1}
  solution: exp(-t) + exp(3.7 - t + w^2/4)*sqrt(pi)/2*(1 + erf((t - 3.7)/w - w/2))
  samples: {rows: 0}
