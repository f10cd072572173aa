name: running
