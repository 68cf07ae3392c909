domain: {x: [0, 1], y: [0, 1], t: [0, 1]}
fields: [u, v]
equations:
  - u_t + u*u_x + v*u_y = 0.01*(u_xx + u_yy)
  - v_t + u*v_x + v*v_y = 0.01*(v_xx + v_yy)
conditions:
  t = 0: [u = x, v = y]
solution: {u: x/(1 + t), v: y/(1 + t)}
