name: small
hidden: [128]
activation: relu
