_target_: hydra_plugins.pgrun_hydra.sweep.PopulationSweeper
max_batch_size: null
params: null
