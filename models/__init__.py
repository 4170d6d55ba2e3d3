"""Networks, the stochastic encoder, its losses and the training methods."""
