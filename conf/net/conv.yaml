name: conv
hidden: [512]  # the dense layers after the convolutions
activation: relu
channel_axis: null  # or first or last, where an image's shape leaves doubt
