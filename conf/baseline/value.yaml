name: value
