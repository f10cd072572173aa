# conv for images, and otherwise medium. Typing either setting below also gives a dense network.
name: auto
hidden: null
activation: null
