hidden: [32]
activation: tanh
