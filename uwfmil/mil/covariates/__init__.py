"""Models of the covariates, alone and beside the outputs of a model of the images."""
