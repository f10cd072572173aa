# A row of outputs for each state of a Discrete observation.
name: table
hidden: []
