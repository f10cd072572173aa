name: large
hidden: [256, 256]
activation: tanh
