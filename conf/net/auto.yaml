# conv for images, table for a Discrete observation, and otherwise medium.
# Setting hidden also gives a dense network.
name: auto
hidden: null
activation: null
channel_axis: null  # set to first or last if an image's shape is ambiguous
