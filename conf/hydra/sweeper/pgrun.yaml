# pgrun expands a grid itself, and reads only these settings of Hydra's basic sweeper.
_target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
max_batch_size: null
params: {}
