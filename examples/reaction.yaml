# A reaction of order n, run at three temperatures. The runs share its order, its rate constant at
# 300 K and its activation energy. The hot run's initial concentration was not recorded.
domain: {t: [0, 30]}
fields: [c]
constants:
  R: 8.314
  T: 300
  c0: 1
  k300: {fit: 0.1, min: 0}
  Ea: {fit: 30000, min: 0}
  n: {fit: 1, min: 0}
equations: c_t = -k300*exp(Ea/R*(1/300 - 1/T))*c^n
conditions: {t = 0: c = c0}
experiments:
  cold:
    constants: {T: 290}
    data: {file: reaction.csv, columns: {c: cold}}
  warm:
    constants: {T: 305, c0: 2}
    data: {file: reaction.csv, columns: {c: warm}}
  hot:
    constants: {T: 320, c0: {fit: 1, min: 0}}
    data: {file: reaction.csv, columns: {c: hot}}
