id: pgrun/ShortCorridor-v0
