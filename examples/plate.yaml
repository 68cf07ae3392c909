# A heated plate, in millimetres and kelvin. Its lower edge is insulated.
domain: {x: [0, 1000], y: [0, 600]}
fields: [T]
constants: {k: pi/1000, heating: 8e-5}
equations:
  - T_xx + T_yy = -heating
conditions:
  x = 0: T = 300
  x = 1000: T = 300
  y = 0: T_y = 0
  y = 600: T = 300 + heating*x*(1000 - x)/2 + 40*sin(k*x) + 10*sin(4*k*x)
solution:
  T: >-
    300 + heating*x*(1000 - x)/2 + 40*sin(k*x)*cosh(k*y)/cosh(600*k)
    + 10*sin(4*k*x)*cosh(4*k*y)/cosh(2400*k)
data: plate.csv
