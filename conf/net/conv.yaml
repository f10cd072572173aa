name: conv
hidden: [512]  # the dense layers after the convolutions
activation: relu
