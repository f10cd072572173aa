name: linear
hidden: []
activation: tanh
