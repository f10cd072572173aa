name: gru
hidden: [64]  # the last size is the GRU's hidden state; earlier ones are dense layers before it
activation: tanh
