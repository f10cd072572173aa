name: conv
hidden: [512]  # the dense layers after the convolutions
activation: relu
channel_axis: null  # set to first or last if an image's shape is ambiguous
