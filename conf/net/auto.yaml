# conv for images, and otherwise medium. Typing hidden or activation also gives a dense network.
name: auto
hidden: null
activation: null
channel_axis: null  # or first or last, where an image's shape leaves doubt
