name: gru
hidden: [64]  # the last is the memory; any others are dense layers before it
activation: tanh
